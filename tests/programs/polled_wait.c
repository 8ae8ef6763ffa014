// Two ranks take turns: one computes for 150 ms, then sends what the other has been polling for; then both compute.
// They time the polling, which is all in MPI but for the loop's few instructions.
#include "job.h"
#include "work.h"

int main(void) {
    double polling = 0;
    join_world();
    gate("start", rank);
    const double start = now();
    for (int round = 0; round < 20; round++) {
        if (round % 2 == rank) {
            WORK_FOR(now, 0.15);
            MPI_Send(NULL, 0, MPI_INT, 1 - rank, 0, WORLD);
        } else {
            MPI_Request request;
            const double entered = now();
            MPI_Irecv(NULL, 0, MPI_INT, 1 - rank, 0, WORLD, &request);
            for (int done = 0; !done;)
                MPI_Test(&request, &done, MPI_STATUS_IGNORE);
            polling += now() - entered;
        }
        WORK_FOR(now, 0.1);
    }
    const double elapsed = now() - start;
    leave_world();
    note("elapsed_s", elapsed, rank);
    note("mpi_s", polling, rank);
    return 0;
}
