// imbalance ROUNDS MS0 MS1: before each barrier, rank 0 computes for MS0 and rank 1 for MS1.
// What both do is in `assemble`, and what the slower does beyond that is in `refine`. The ranks time themselves.
#include <stdlib.h>

#include "job.h"
#include "work.h"

__attribute__((noipa)) static void assemble(double seconds) { WORK_FOR(now, seconds); }

__attribute__((noipa)) static void refine(double seconds) { WORK_FOR(now, seconds); }

int main(int argc, char **argv) {
    require(argc == 4, "the rounds and both ranks' work are given");
    const double work[2] = {atof(argv[2]) * 1e-3, atof(argv[3]) * 1e-3};
    const double shared = work[0] < work[1] ? work[0] : work[1];
    double in_mpi = 0;
    join_world();
    gate("start", rank);
    const double start = now();
    for (int round = 0; round < atoi(argv[1]); round++) {
        assemble(shared);
        refine(work[rank] - shared);
        double entered = now();
        MPI_Barrier(WORLD);
        in_mpi += now() - entered;
    }
    const double elapsed = now() - start;
    leave_world();
    note("elapsed_s", elapsed, rank);
    note("mpi_s", in_mpi, rank);
    return 0;
}
