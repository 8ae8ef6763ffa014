// Few functions, since each classic probe is slow to remove: a vector of counts, and a request.
#include "job.h"

int main(void) {
    join_world();
    require(ranks == 2, "there are two ranks");
    gate("start", rank);
    int data[8] = {0}, received[8], sends[2] = {1, 3}, starts[2] = {0, 4};
    int receives[2] = {sends[rank], sends[rank]};
    for (int round = 0; round < 50; round++) {
        MPI_Request request;
        MPI_Status status;
        MOVE(16, 8 * sends[rank], MPI_Alltoallv, data, sends, starts, MPI_INT, received, receives, starts, MPI_INT, WORLD);
        MOVE(0, 20, MPI_Irecv, received, 8, MPI_INT, 1 - rank, 0, WORLD, &request);
        MOVE(20, 0, MPI_Send, data, 5, MPI_INT, 1 - rank, 0, WORLD);
        CALL(MPI_Wait, &request, &status);
    }
    return leave_world();
}
