// One rank fills the memory that its recorder shares with random numbers, until the gate `stop`.
#include <stdlib.h>

#include "job.h"

int main(void) {
    char line[512];
    join_world();
    gate("start", rank);
    MPI_Barrier(WORLD);
    reach("called", rank);
    srandom(1);
    do {
        FILE *maps = fopen("/proc/self/maps", "r");
        for (unsigned long from, to; fgets(line, sizeof line, maps);)
            if (strstr(line, "memfd:kpx-recorder") && sscanf(line, "%lx-%lx", &from, &to) == 2)
                // Small numbers pass for positions and kinds more often.
                for (long *word = (long *)from; word < (long *)to; word++)
                    *word = random() % 2 ? random() << 33 ^ random() : random() % 40 * 0x10101;
        fclose(maps);
        reach("scribbled", rank);
    } while (!is_open("stop"));
    _Exit(0);
}
