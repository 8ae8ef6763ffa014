// stacks KIND: spends 0.8 s of CPU time on a stack that is hard to unwind.
// `vdso` reads the clock, and `deep` works below more stack than a sample can hold.
#include <string.h>

#include "stage.h"
#include "work.h"

__attribute__((noipa)) static void watch_clock(void) {
    for (double end = cpu_now() + 0.8; cpu_now() < end;)
        for (int i = 0; i < 10000; i++)
            now();
}

__attribute__((noipa)) static void bottom(void) { WORK_FOR(cpu_now, 0.8); }

__attribute__((noipa)) static int descend(int depth) {
    volatile char frame[1024];
    frame[0] = depth;
    if (depth == 0)
        bottom();
    else
        descend(depth - 1);
    return frame[0];
}

int main(int argc, char **argv) {
    require(argc == 2, "a kind is given");
    gate("start", 0);
    if (strcmp(argv[1], "vdso") == 0)
        watch_clock();
    else
        descend(1000);
    return 0;
}
