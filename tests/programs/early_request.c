// Rank 0 starts a persistent send of 1,024 bytes 100 times, having made it before the tracer came.
#include "job.h"

int main(void) {
    static char buffer[1024];
    MPI_Request request;
    MPI_Status status;
    join_world();
    if (rank == 0)
        MPI_Send_init(buffer, 1024, MPI_BYTE, 1, 0, WORLD, &request);
    else
        MPI_Recv_init(buffer, 1024, MPI_BYTE, 0, 0, WORLD, &request);
    gate("start", rank);
    for (int i = 0; i < 100; i++) {
        MPI_Start(&request);
        MPI_Wait(&request, &status);
    }
    MPI_Request_free(&request);
    return leave_world();
}
