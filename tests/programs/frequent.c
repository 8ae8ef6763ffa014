// Each rank makes 50,000 calls a second until `stop` opens. Rank 1 waits for rank 0's `produce` for most of
// the time, and notes for which share.
#include "job.h"

__attribute__((noipa)) static void produce(double until) {
    while (now() < until)
        for (int step = 0; step < 500; step++)
            __asm__ volatile("");
}

int main(void) {
    double waited = 0, sent = 1;
    join_world();
    gate("start", rank);
    const double start = now();
    for (long round = 0; sent > 0; round++) {
        if (rank == 0) {
            produce(now() + 38e-6);
            sent = round % 4096 == 0 && is_open("stop") ? 0 : now();
            MPI_Send(&sent, 1, MPI_DOUBLE, 1, 0, WORLD);
            MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        } else {
            spin(4e-6);
            const double entered = now();
            MPI_Recv(&sent, 1, MPI_DOUBLE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            waited += sent > entered ? sent - entered : 0;
            MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        }
    }
    note("waited_s", waited, rank);
    note("elapsed_s", now() - start, rank);
    return leave_world();
}
