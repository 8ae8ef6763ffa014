// on_and_off: from the gate `start` until `stop` opens, no rank is in a call for 10 ms, and then all but rank 0 are.
#include <unistd.h>

#include "job.h"

int main(void) {
    join_world();
    gate("start", rank);
    for (int stop = 0; !stop;) {
        usleep(rank == 0 ? 20000 : 10000);
        stop = rank == 0 && is_open("stop");
        MPI_Bcast(&stop, 1, MPI_INT, 0, WORLD);
    }
    return leave_world();
}
