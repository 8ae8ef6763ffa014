// usage: scaling LAW ITERATIONS STEPS
// The ranks share so many steps an iteration in `solve`. With `serial`, rank 0 then takes a twentieth as many in
// `summarize`; with `replicated`, every rank does; with `gathering`, each sends all others 1,000 bytes.
#include <stdlib.h>

#include "job.h"
#include "work.h"

__attribute__((noipa)) static void solve(long steps) {
    for (unsigned long state = 1; steps > 0; steps--)
        STEP(state);
}

__attribute__((noipa)) static void summarize(long steps) {
    for (unsigned long state = 2; steps > 0; steps--)
        STEP(state);
}

int main(int count, char **words) {
    enum { BYTES = 1000 };
    require(count == 4, "three arguments");
    join_world();
    const long steps = atol(words[3]);
    char *outgoing = calloc((size_t)ranks, BYTES), *incoming = calloc((size_t)ranks, BYTES);
    for (long iteration = atol(words[2]); iteration > 0; iteration--) {
        solve(steps / ranks);
        if (strcmp(words[1], "gathering") == 0)
            MPI_Alltoall(outgoing, BYTES, MPI_BYTE, incoming, BYTES, MPI_BYTE, WORLD);
        else if (strcmp(words[1], "replicated") == 0 || rank == 0)
            summarize(steps / 20);
        MPI_Barrier(WORLD);
    }
    return leave_world();
}
