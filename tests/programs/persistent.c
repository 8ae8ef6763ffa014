// Two ranks start persistent requests of every mode, singly and together.
#include "job.h"

static char out[1024], in[3][2048];
static MPI_Status statuses[6];

static void started_singly(int peer) {
    MPI_Request request;
    if (rank == 0)
        CALL(MPI_Send_init, out, 1024, MPI_BYTE, peer, 0, WORLD, &request);
    else
        CALL(MPI_Recv_init, in[0], 2048, MPI_BYTE, peer, 0, WORLD, &request);
    for (int i = 0; i < 100; i++) {
        MOVE(rank == 0 ? 1024 : 0, rank == 1 ? 1024 : 0, MPI_Start, &request);
        CALL(MPI_Wait, &request, statuses);
    }
    // The next request may get this one's handle, and must not inherit its size.
    CALL(MPI_Request_free, &request);
}

static void started_together(int peer) {
    MPI_Request requests[6];
    for (int tag = 0; tag < 3; tag++)
        CALL(MPI_Recv_init, in[tag], 100, MPI_INT, peer, tag, WORLD, &requests[tag]);
    CALL(MPI_Ssend_init, out, 3, MPI_INT, peer, 0, WORLD, &requests[3]);
    CALL(MPI_Bsend_init, out, 5, MPI_INT, peer, 1, WORLD, &requests[4]);
    CALL(MPI_Rsend_init, out, 7, MPI_INT, peer, 2, WORLD, &requests[5]);
    for (int i = 0; i < 10; i++) {
        MOVE(0, 60, MPI_Startall, 3, requests);
        CALL(MPI_Barrier, WORLD);
        MOVE(60, 0, MPI_Startall, 3, requests + 3);
        CALL(MPI_Waitall, 6, requests, statuses);
    }
    for (int i = 0; i < 6; i++)
        CALL(MPI_Request_free, &requests[i]);
}

int main(void) {
    static char buffered[1 << 16];
    join_world();
    MPI_Buffer_attach(buffered, sizeof buffered);
    gate("start", rank);
    started_singly(1 - rank);
    started_together(1 - rank);
    return leave_world();
}
