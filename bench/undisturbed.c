// undisturbed SECONDS NAME: reads the clock for so long, and notes the time that long steps of it have lost.
// Those are the interrupts and the other tasks on its CPU. It notes the wait for the latter by itself too.
#include <mpi.h>
#include <stdlib.h>

#include "meter.h"

static double queued_s(void) {
    double queued_ns;
    FILE *file = fopen("/proc/self/schedstat", "r");
    require(file && fscanf(file, "%*s %lf", &queued_ns) == 1, "the kernel's totals can be read");
    fclose(file);
    return queued_ns * 1e-9;
}

int main(int argc, char **argv) {
    require(argc == 3, "the length and a number for the notes are given");
    MPI_Init(NULL, NULL);
    double queued_before_s = queued_s();
    uint64_t start = clock_ns(CLOCK_MONOTONIC), work_ns = (uint64_t)(atof(argv[1]) * 1e9);
    work_undisturbed(work_ns);
    double elapsed_ns = (double)(clock_ns(CLOCK_MONOTONIC) - start);
    note("queued_s", queued_s() - queued_before_s, atoi(argv[2]));
    note("lost_s", (elapsed_ns - (double)work_ns) * 1e-9, atoi(argv[2]));
    return MPI_Finalize();
}
