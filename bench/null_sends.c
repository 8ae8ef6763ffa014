// null_sends CALLS PAUSE_MS: one rank sends to MPI_PROC_NULL in bursts, with a pause after each in which a collector
// can catch up. It notes the CPU time of a call in the median burst.
#include <stdlib.h>
#include <unistd.h>

#include "job.h"

enum { BURST = 10000, MOST_BURSTS = 20000 };

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static double times[MOST_BURSTS];
    require(argc == 3 && atol(argv[1]) / BURST <= MOST_BURSTS, "the calls and the pause are given");
    const int bursts = atol(argv[1]) / BURST, pause_ms = atoi(argv[2]);
    double value = 0;
    join_world();
    gate("start", rank);
    for (int burst = 0; burst < bursts; burst++) {
        const double start = cpu_now();
        for (int i = 0; i < BURST; i++)
            MPI_Send(&value, 1, MPI_DOUBLE, MPI_PROC_NULL, 0, WORLD);
        times[burst] = (cpu_now() - start) / BURST;
        if (pause_ms)
            usleep(1000 * pause_ms);
    }
    qsort(times, bursts, sizeof *times, compare);
    note("call_s", times[bursts / 2], rank);
    gate("stop", rank);
    MPI_Finalize();
    return 0;
}
