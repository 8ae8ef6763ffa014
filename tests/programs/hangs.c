// Hangs, or only seems to, in the way that its argument names.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "job.h"

static int word, other_word;

static void receive_in_a_ring(void) {
    MPI_Recv(&word, 1, MPI_INT, (rank + 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE); // @ring
}

static void send_to_each_other(void) {
    MPI_Ssend(&word, 1, MPI_INT, 1 - rank, 0, WORLD); // @ssend
}

__attribute__((noipa)) static int next_rank(void) { return (rank + 1) % ranks; }

// The caller keeps no copy of the peer.
static void receive_from_a_result(void) {
    MPI_Recv(&word, 1, MPI_INT, next_rank(), 0, WORLD, MPI_STATUS_IGNORE);
}

static void receive_from_anyone(void) {
    MPI_Recv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
}

// The next rank there is the previous one in the world.
static void receive_in_a_reversed_ring(void) {
    MPI_Comm reversed;
    int own;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Comm_rank(reversed, &own);
    MPI_Recv(&word, 1, MPI_INT, (own + 1) % ranks, 0, reversed, MPI_STATUS_IGNORE);
}

static void wait_for_the_wrong_tag(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(&word, 1, MPI_INT, 1 - rank, 1, WORLD, &requests[0]);
    MPI_Issend(&other_word, 1, MPI_INT, 1 - rank, 2, WORLD, &requests[1]);
    MPI_Waitall(2, requests, statuses);
}

static void exchange_with_the_wrong_tag(void) {
    MPI_Sendrecv(&other_word, 1, MPI_INT, 1 - rank, 1, &word, 1, MPI_INT, 1 - rank, 2, WORLD, MPI_STATUS_IGNORE);
}

static void skip_a_barrier(void) {
    if (rank == 1)
        MPI_Recv(&word, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
}

static void sleep_before_a_barrier(void) {
    if (rank == 1)
        gate("stop", rank);
    MPI_Barrier(WORLD); // @barrier
}

static void spin_before_a_barrier(void) {
    while (rank == 1 && !is_open("stop"))
        spin(0.05);
    MPI_Barrier(WORLD);
}

static void *send_late(void *unused) {
    gate("stop", rank);
    MPI_Send(&other_word, 1, MPI_INT, 1 - rank, 0, WORLD);
    return unused;
}

static void receive_from_a_late_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, send_late, NULL);
    receive_in_a_ring();
    pthread_join(thread, NULL);
}

// Each rank is nearly always in the one call, whose peer is the other rank.
static void exchange_healthily(void) {
    for (int round = 1; !other_word; round++) {
        word = rank == 0 && round % 64 == 0 && is_open("stop");
        MPI_Sendrecv(&word, 1, MPI_INT, 1 - rank, 0, &other_word, 1, MPI_INT, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
        other_word |= word;
    }
}

static const struct {
    const char *name;
    void (*run)(void);
} ways[] = {
    {"ring", receive_in_a_ring},
    {"ssend", send_to_each_other},
    {"result", receive_from_a_result},
    {"anyone", receive_from_anyone},
    {"reversed", receive_in_a_reversed_ring},
    {"waitall", wait_for_the_wrong_tag},
    {"sendrecv", exchange_with_the_wrong_tag},
    {"skipped", skip_a_barrier},
    {"asleep", sleep_before_a_barrier},
    {"spinning", spin_before_a_barrier},
    {"thread", receive_from_a_late_thread},
    {"healthy", exchange_healthily},
};

int main(int argc, char **argv) {
    require(argc == 2, "a way to hang is named");
    int provided;
    MPI_Init_thread(NULL, NULL, strcmp(argv[1], "thread") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    reach("start", rank);
    for (size_t way = 0; way < sizeof ways / sizeof *ways; way++)
        if (strcmp(argv[1], ways[way].name) == 0)
            ways[way].run();
    return leave_world();
}
