// amdahl SERIAL_MS PARALLEL_MS [endless]: in each of 10 rounds rank 0 alone is in `prepare`, and then all share `solve`.
#include <stdlib.h>

#include "job.h"
#include "work.h"

__attribute__((noipa)) static void prepare(double seconds) { WORK_FOR(now, seconds); }

__attribute__((noipa)) static void solve(double seconds) { WORK_FOR(now, seconds); }

int main(int argc, char **argv) {
    double serial = 0;
    int round = 0;
    join_world();
    reach("start", rank);
    const double start = now();
    for (; argc > 3 ? !is_open("never") : round < 10; round++) {
        const double began = now();
        if (rank == 0)
            prepare(atof(argv[1]) * 1e-3);
        serial += now() - began;
        MPI_Bcast(&round, 1, MPI_INT, 0, WORLD);
        solve(atof(argv[2]) * 1e-3 / ranks);
        MPI_Barrier(WORLD);
    }
    note("elapsed_s", now() - start, rank);
    note("serial_s", serial, rank);
    return leave_world();
}
