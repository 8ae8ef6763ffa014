// Spends planted CPU time by function, loop and line. Rank 1 spends twice as long in `relax` as rank 0.
//
//   solve     0.3 s of its own
//     smooth  0.9 s: 0.6 s in its first loop, 0.3 s in its second
//   relax     0.3 s on rank 0, 0.6 s on rank 1
#include "job.h"
#include "work.h"

__attribute__((noipa)) static void smooth(void) { // @smooth
    unsigned long state = 1;
    for (double end = cpu_now() + 0.6; cpu_now() < end;) { // @long-loop
        for (int i = 0; i < 100000; i++) STEP(state);      // @long-line
    }                                                      // @long-loop-end
    for (double end = cpu_now() + 0.3; cpu_now() < end;) { // @short-loop
        for (int i = 0; i < 100001; i++) STEP(state);      // @short-line
    }                                                      // @short-loop-end
}

__attribute__((noipa)) static void solve(void) {
    smooth();
    WORK_FOR(cpu_now, 0.3);
}

__attribute__((noipa)) static void relax(void) { WORK_FOR(cpu_now, 0.3 * (rank + 1)); }

int main(void) {
    join_world();
    gate("start", rank);
    solve();
    relax();
    MPI_Barrier(WORLD);
    return leave_world();
}
