// until_stopped MS0 MS1: until `stop` opens, rank 0 computes for MS0 and the others for MS1 before each reduction.
// Each rank notes the share of its time that it was in MPI.
#include <stdlib.h>

#include "job.h"
#include "work.h"

__attribute__((noipa)) static void solve(double seconds) { WORK_FOR(now, seconds); }

int main(int argc, char **argv) {
    require(argc == 3, "both ranks' work is given");
    join_world();
    reach("start", rank);
    double start = now(), in_mpi = 0;
    for (int is_over = 0; !is_over;) {
        solve(atof(argv[rank ? 2 : 1]) * 1e-3);
        is_over = is_open("stop");
        double entered = now();
        MPI_Allreduce(MPI_IN_PLACE, &is_over, 1, MPI_INT, MPI_MAX, WORLD);
        in_mpi += now() - entered;
    }
    note("mpi_share", in_mpi / (now() - start), rank);
    return leave_world();
}
