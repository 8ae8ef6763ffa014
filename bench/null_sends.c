// null_sends CALLS PAUSE_MS KIND: one rank sends to MPI_PROC_NULL in bursts, with a pause after each in which a
// collector can catch up. It notes the CPU time of a call in the median burst. The kind `same` repeats one call,
// `varied` changes its count each time, and `poll` tests a receive instead.
#include <stdlib.h>
#include <unistd.h>

#include "job.h"

enum { BURST = 10000, MOST_BURSTS = 20000 };

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static double times[MOST_BURSTS];
    require(argc == 4 && atol(argv[1]) / BURST <= MOST_BURSTS, "the calls, the pause and the kind are given");
    const int bursts = atol(argv[1]) / BURST, pause_ms = atoi(argv[2]);
    double value = 0;
    const int polls = strcmp(argv[3], "poll") == 0, varies = strcmp(argv[3], "varied") == 0;
    MPI_Request request;
    join_world();
    MPI_Irecv(&value, 1, MPI_DOUBLE, 0, 0, WORLD, &request);
    gate("start", rank);
    for (int burst = 0; burst < bursts; burst++) {
        const double start = cpu_now();
        for (int i = 0, found; polls && i < BURST; i++)
            MPI_Test(&request, &found, MPI_STATUS_IGNORE);
        for (int i = 0; !polls && i < BURST; i++)
            MPI_Send(&value, 1 - (i & varies), MPI_DOUBLE, MPI_PROC_NULL, 0, WORLD);
        times[burst] = (cpu_now() - start) / BURST;
        if (pause_ms)
            usleep(1000 * pause_ms);
    }
    qsort(times, bursts, sizeof *times, compare);
    note("call_ns", 1e9 * times[bursts / 2], rank);
    gate("stop", rank);
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Finalize();
    return 0;
}
