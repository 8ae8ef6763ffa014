// Two threads, on two NUMA nodes, each sweep their own halves of two arrays and read all of a third.
// The first thread has touched `misplaced` and `table` first, and each its own half of `placed`.
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <stdlib.h>

#include "stage.h"

enum { ELEMENTS = 1 << 20, HALF = ELEMENTS / 2, STRIDE = 8 };

static long placed[ELEMENTS], table[ELEMENTS];
static volatile long total;

__attribute__((noinline)) static void sweep(long *half) {
    for (long index = 0; index < HALF; index += STRIDE)
        half[index] += index;
}

int main(void) {
    long *misplaced = malloc(ELEMENTS * sizeof(long)); // @misplaced
#pragma omp parallel num_threads(2)
    {
        int own = omp_get_thread_num();
        cpu_set_t cpu;
        CPU_ZERO(&cpu);
        CPU_SET(own, &cpu);
        require(sched_setaffinity(0, sizeof cpu, &cpu) == 0, "there are two CPUs");
        for (long index = 0; index < ELEMENTS && own == 0; index += 512)
            misplaced[index] = table[index] = 1;
        for (long index = 0; index < HALF; index += 512)
            placed[own * HALF + index] = 1;
#pragma omp barrier
        for (double end_s = now() + 4; now() < end_s;) {
            sweep(misplaced + own * HALF);
            sweep(placed + own * HALF);
            long sum = 0;
            for (long index = 0; index < ELEMENTS; index += 2 * STRIDE)
                sum += table[index];
            total = sum;
        }
    }
    return 0;
}
