// Each rank keeps to one CPU, computes for the same CPU time, and notes how long it was kept waiting.
#define _GNU_SOURCE
#include <sched.h>

#include "job.h"
#include "work.h"

// The launcher may have bound the ranks already, and then each has one CPU to choose from.
static void keep_to_one_cpu(void) {
    cpu_set_t allowed, chosen;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&chosen);
    for (int cpu = 0, skip = rank % CPU_COUNT(&allowed); CPU_COUNT(&chosen) == 0; cpu++)
        if (CPU_ISSET(cpu, &allowed) && skip-- == 0)
            CPU_SET(cpu, &chosen);
    require(sched_setaffinity(0, sizeof chosen, &chosen) == 0, "the rank can be bound");
    note("cpu", sched_getcpu(), rank);
}

int main(void) {
    double preempted = 0;
    join_world();
    keep_to_one_cpu();
    gate("start", rank);
    for (int round = 0; round < 10; round++) {
        const double wall = now(), cpu = cpu_now();
        WORK_FOR(cpu_now, 0.06);
        preempted += (now() - wall) - (cpu_now() - cpu);
        MPI_Barrier(WORLD);
    }
    leave_world();
    note("preempted_s", preempted, rank);
    return 0;
}
