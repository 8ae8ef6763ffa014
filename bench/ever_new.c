// ever_new: never has the same stack twice, and starts a child of a few seconds ten times a second.
// Whatever its watcher keeps of stacks or of processes that have ended soon shows.
#include <mpi.h>
#include <signal.h>
#include <stdlib.h>

#include "meter.h"

enum { DEPTH = 60, WORK_NS = 200000, CHILD_EVERY_NS = 100000000, CHILD_S = 3 };

static volatile int turns[2];

__attribute__((noinline)) static void descend(int depth) {
    if (depth == 0) {
        work_undisturbed(WORK_NS);
        for (int poll = 0, is_there; poll < 1000; poll++)
            MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &is_there, MPI_STATUS_IGNORE);
    } else if (rand() % 2) {
        descend(depth - 1);
        turns[0]++;
    } else {
        turns[1]++;
        descend(depth - 1);
        turns[1]--;
    }
}

int main(void) {
    MPI_Init(NULL, NULL);
    signal(SIGCHLD, SIG_IGN);
    for (;;) {
        for (uint64_t start = clock_ns(CLOCK_MONOTONIC); clock_ns(CLOCK_MONOTONIC) - start < CHILD_EVERY_NS;)
            descend(DEPTH);
        if (fork() == 0) {
            sleep(CHILD_S);
            _exit(0);
        }
    }
}
