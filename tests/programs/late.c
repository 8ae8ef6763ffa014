// late KIND ROUNDS: in each round rank 0 spends 20 ms in `dawdle`, and rank 1 waits for it in the way that KIND names.
// What both do comes after that, so it is not what rank 0 is in when the wait ends.
#include <stdlib.h>

#include "entries.h"
#include "work.h"

__attribute__((noipa)) static void dawdle(void) { WORK_FOR(now, 0.02); }

__attribute__((noipa)) static void share(void) { WORK_FOR(now, 0.005); }

static char large[1 << 20];
static int in, out;

static void communicate(const char *kind) {
    if (strcmp(kind, "late_sender") == 0)
        rank == 0 ? MPI_Send(&out, 1, MPI_INT, 1, 0, WORLD) : MPI_Recv(&in, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    else if (strcmp(kind, "late_receiver") == 0)
        rank == 1 ? MPI_Send(large, sizeof large, MPI_CHAR, 0, 0, WORLD)
                  : MPI_Recv(large, sizeof large, MPI_CHAR, 1, 0, WORLD, MPI_STATUS_IGNORE);
    else if (strcmp(kind, "wait_at_collective") == 0)
        MPI_Allreduce(&out, &in, 1, MPI_INT, MPI_SUM, WORLD);
    else if (strcmp(kind, "late_broadcast") == 0)
        MPI_Bcast(&in, 1, MPI_INT, 0, WORLD);
    else
        MPI_Reduce(&out, &in, 1, MPI_INT, MPI_SUM, 1, WORLD);
}

int main(int argc, char **argv) {
    require(argc == 3, "the kind and the rounds are given");
    join_world();
    gate("start", rank);
    for (int round = 0; round < atoi(argv[2]) && !is_open("never"); round++) {
        if (rank == 0)
            dawdle();
        share();
        LOGGED(communicate(argv[1]));
        if (round == 2)
            reach("running", rank);
    }
    return leave_world();
}
