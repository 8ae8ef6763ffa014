// Rank 0 is late because of a function, in a file, whose names are markup, escapes and formulas.
#include <sys/prctl.h>

#include "job.h"
#include "work.h"

void hostile(void) __asm__("\"</script><img src=x onerror=alert`1`>\033[2J';,x\"");

int main(void) {
    prctl(PR_SET_NAME, "=1+1\"<u>\033[31m,\n");
    join_world();
    gate("start", rank);
    for (int round = 0; !is_open("stop") || round < 20; round++) {
        if (rank == 0)
            hostile();
        MPI_Barrier(WORLD);
    }
    return leave_world();
}

#line 1 "/@SUM(1)</script><u>\033[2J.c"
__attribute__((noipa)) void hostile(void) { WORK_FOR(now, 0.02); }
