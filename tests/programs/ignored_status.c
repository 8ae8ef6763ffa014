// Rank 1 posts room for 400 bytes, gets 40, and asks for no status.
#include "job.h"

int main(void) {
    int buffer[100] = {0};
    MPI_Request request;
    join_world();
    gate("start", rank);
    if (rank == 0) {
        MPI_Send(buffer, 10, MPI_INT, 1, 0, WORLD);
        MPI_Send(buffer, 10, MPI_INT, 1, 0, WORLD);
    } else {
        MPI_Recv(buffer, 100, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(buffer, 100, MPI_INT, 0, 0, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    return leave_world();
}
