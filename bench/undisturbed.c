// undisturbed SECONDS NAME: reads the clock for so long, and notes the time that long steps of it have lost.
// Those are the interrupts and the other tasks on its CPU.
#include <mpi.h>
#include <stdlib.h>

#include "meter.h"

int main(int argc, char **argv) {
    require(argc == 3, "the length and a number for the notes are given");
    MPI_Init(NULL, NULL);
    uint64_t start = clock_ns(CLOCK_MONOTONIC), work_ns = (uint64_t)(atof(argv[1]) * 1e9);
    work_undisturbed(work_ns);
    double elapsed_ns = (double)(clock_ns(CLOCK_MONOTONIC) - start);
    note("work_s", (double)work_ns * 1e-9, atoi(argv[2]));
    note("lost_s", (elapsed_ns - (double)work_ns) * 1e-9, atoi(argv[2]));
    return MPI_Finalize();
}
