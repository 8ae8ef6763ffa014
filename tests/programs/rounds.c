// rounds COUNT [ENDING]: checked reductions, COUNT of them before the gate `stop` and one after it.
// Then the last rank ends as told: `abort` in MPI_Abort, `hang` in a receive, and a number with that status.
#include <stdlib.h>

#include "job.h"

static void reduce(int round) {
    int sum;
    MOVE(4, 4, MPI_Allreduce, &round, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    require(sum == round * ranks, "the sum is right");
}

int main(int argc, char **argv) {
    const char *ending = argc > 2 ? argv[2] : "0";
    join_world();
    gate("start", rank);
    for (int round = 0; round < atoi(argv[1]); round++)
        reduce(round);
    gate("stop", rank);
    reduce(-1);
    if (strcmp(ending, "abort") == 0) {
        gate("abort", rank);
        if (rank == ranks - 1)
            MPI_Abort(WORLD, 7);
        MPI_Barrier(WORLD);
    } else if (strcmp(ending, "hang") == 0) {
        reach("hang", rank);
        MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    }
    leave_world();
    printf("rank %d is done\n", rank);
    return rank == ranks - 1 ? atoi(ending) : 0;
}
