// counted ROUNDS: each round calls `update_cell` three times and `update_edge`, which takes 2 ms, once.
// One line of `update_cell` runs on every third call. With `hot` as well, `tiny_step` is called for a second.
#include <stdlib.h>

#include "job.h"
#include "work.h"

static volatile int cells, corners;

__attribute__((noipa)) static void update_cell(int index) {
    cells += index;
    if (index == 2)
        corners++; // @corner
}

__attribute__((noipa)) static void update_edge(void) { WORK_FOR(now, 0.002); }

__attribute__((noipa)) static void tiny_step(void) { cells++; }

int main(int argc, char **argv) {
    double in_edge = 0;
    long steps = 0;
    join_world();
    gate("start", rank);
    for (int round = 0; round < atoi(argv[1]); round++) {
        for (int index = 0; index < 3; index++)
            update_cell(index);
        const double start = now();
        update_edge();
        in_edge += now() - start;
        spin(0.005);
    }
    for (double end = now() + 1; argc > 2 && now() < end; steps++)
        tiny_step();
    note("edge_s", in_edge, rank);
    note("tiny_steps", steps, rank);
    return leave_world();
}
