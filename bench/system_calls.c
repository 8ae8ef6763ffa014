// system_calls SECONDS: makes the cheapest system call for so long, and notes what one takes in the median burst.
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stage.h"

enum { BURST = 10000, MOST_BURSTS = 100000 };

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int count, char **words) {
    static double times[MOST_BURSTS];
    require(count == 2, "the time is given");
    int bursts = 0;
    gate("start", 0);
    for (const double end = now() + atof(words[1]); now() < end && bursts < MOST_BURSTS; bursts++) {
        const double start = cpu_now();
        for (int i = 0; i < BURST; i++)
            syscall(SYS_getppid);
        times[bursts] = (cpu_now() - start) / BURST;
    }
    qsort(times, bursts, sizeof *times, compare);
    note("call_ns", 1e9 * times[bursts / 2], 0);
    return 0;
}
