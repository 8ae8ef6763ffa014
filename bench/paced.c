// paced send|poll: makes MPI calls at the rate a second that the meter's setting gives, and does
// nothing in between but read the clock. The meter's reading is the nanoseconds spent on that.
//
// A long step of the clock means that a probe, a sample or another task took the CPU, and is left
// out, as is every step that holds a call. Unlike a count of work done, this does not depend on
// the CPU's speed, which on a shared host varies by more than the budget.
#include <mpi.h>
#include <string.h>

#include "meter.h"

static void call(int polls) {
    int word = 0;
    if (polls)
        MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &word, MPI_STATUS_IGNORE);
    else
        MPI_Send(&word, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    require(argc == 2, "the argument is send or poll");
    int polls = strcmp(argv[1], "poll") == 0;
    struct meter *meter = open_meter(rank);
    gate("start", rank);

    uint64_t undisturbed = 0, at_last_call = 0;
    for (uint64_t before = clock_ns(CLOCK_MONOTONIC);;) {
        int due = (undisturbed - at_last_call) * meter->setting >= 1000000000;
        if (due) {
            call(polls);
            at_last_call = undisturbed;
        }
        uint64_t after = clock_ns(CLOCK_MONOTONIC);
        if (!due && after - before <= LONGEST_UNDISTURBED_STEP_NS)
            meter->reading = undisturbed += after - before;
        before = after;
    }
}
