// Rank 0 sends to rank 1 before the gate `start`, and to each other rank after it.
#include "job.h"

static char buffer[1 << 18];

static void send_to(int peer, int messages) {
    for (int message = 0; message < messages; message++) {
        if (rank == 0)
            MPI_Ssend(buffer, sizeof buffer, MPI_CHAR, peer, 0, WORLD);
        else if (rank == peer)
            MPI_Recv(buffer, sizeof buffer, MPI_CHAR, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
}

int main(void) {
    join_world();
    send_to(1, 10);
    gate("start", rank);
    for (int peer = 1; peer < ranks; peer++)
        send_to(peer, 40);
    // A very short window gets no findings.
    spin(0.1);
    gate("stop", rank);
    return leave_world();
}
