// Rank 0 makes bursts of calls that have nothing to do, and the other ranks sleep. The meter's
// reading is the CPU time of a call in the latest burst, in picoseconds.
#include <mpi.h>

#include "meter.h"

// The pause lets a collector keep up: an event that is lost costs less than one that is kept.
enum { CALLS = 1000, PAUSE_US = 5000 };

int main(int argc, char **argv) {
    int rank, word = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    struct meter *meter = open_meter(rank);
    reach("start", rank);

    while (!is_open("stop")) {
        if (rank != 0) {
            sleep(5);
            continue;
        }
        uint64_t start = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        for (int i = 0; i < CALLS; i++)
            MPI_Send(&word, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_WORLD);
        meter->reading = (clock_ns(CLOCK_THREAD_CPUTIME_ID) - start) * 1000 / CALLS;
        usleep(PAUSE_US);
    }
    MPI_Finalize();
}
