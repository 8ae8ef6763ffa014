// polling CALL SECONDS [CALM_SECONDS]: two ranks go through rounds of 100 ms. In each they make the hot CALL (`test`,
// `iprobe` or `sendrecv`) as fast as they can, then one MPI_Allreduce, one MPI_Testall and one MPI_Sendrecv_replace.
// With CALM_SECONDS they go on that long, with only one hot call a round, made from another line.
#include <stdlib.h>

#include "job.h"

static MPI_Request pending;
static MPI_Status status;
static int flag, value;

static inline __attribute__((always_inline)) void hot_call(char which) {
    if (which == 't')
        MPI_Test(&pending, &flag, &status);
    else if (which == 'i')
        MPI_Iprobe(MPI_ANY_SOURCE, 1, WORLD, &flag, &status);
    else
        MPI_Sendrecv(&rank, 1, MPI_INT, 0, 0, &value, 1, MPI_INT, 0, 0, MPI_COMM_SELF, &status);
}

static void rare_calls(void) {
    MPI_Request none = MPI_REQUEST_NULL;
    MPI_Allreduce(MPI_IN_PLACE, &flag, 1, MPI_INT, MPI_MAX, WORLD);
    MPI_Testall(1, &none, &flag, &status);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, 1 - rank, 2, 1 - rank, 2, WORLD, &status);
}

__attribute__((noipa)) static long hot_phase(char which, int rounds) {
    long calls = 0;
    for (int round = 0; round < rounds; round++) {
        for (double end = now() + 0.1; now() < end;)
            for (int i = 0; i < 100; i++, calls++)
                hot_call(which);
        rare_calls();
    }
    return calls;
}

__attribute__((noipa)) static void calm_phase(int rounds) {
    for (int round = 0; round < rounds; round++) {
        spin(0.1);
        MPI_Test(&pending, &flag, &status); // @calm
        rare_calls();
    }
}

int main(int argc, char **argv) {
    const int hot_rounds = atof(argv[2]) * 10, calm_rounds = argc > 3 ? atof(argv[3]) * 10 : 0;
    join_world();
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &pending);
    gate("start", rank);
    note("hot_calls", hot_phase(argv[1][0], hot_rounds), rank);
    calm_phase(calm_rounds);
    note("rounds", hot_rounds + calm_rounds, rank);
    MPI_Cancel(&pending);
    MPI_Wait(&pending, &status);
    return leave_world();
}
