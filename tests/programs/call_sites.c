// Rank 0 sends from two places: messages of three sizes from one, and from the other to a receiver that is late.
#include "job.h"

static char buffer[100000];

__attribute__((noipa)) static void send_sized(int bytes, int times) {
    MPI_Status status;
    for (int i = 0; i < times; i++) {
        if (rank == 0)
            MPI_Ssend(buffer, bytes, MPI_BYTE, 1, 0, WORLD); // @sized
        else
            MPI_Recv(buffer, bytes, MPI_BYTE, 0, 0, WORLD, &status);
    }
}

__attribute__((noipa)) static void send_slowly(void) {
    MPI_Status status;
    double waited = 0;
    for (int i = 0; i < 4; i++) {
        if (rank == 0) {
            double start = now();
            MPI_Ssend(buffer, 1, MPI_BYTE, 1, 0, WORLD); // @slow
            waited += now() - start;
        } else {
            MPI_Probe(0, 0, WORLD, &status);
            spin(0.05);
            MPI_Recv(buffer, 1, MPI_BYTE, 0, 0, WORLD, &status);
        }
    }
    note("waited_s", waited, rank);
}

int main(void) {
    join_world();
    gate("start", rank);
    send_sized(10, 30);
    send_sized(1000, 20);
    send_sized(100000, 10);
    send_slowly();
    return leave_world();
}
