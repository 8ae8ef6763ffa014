// On a communicator from before the gate, with the world's ranks in reverse, each rank sends to the next.
#include "job.h"

int main(void) {
    int own, in;
    MPI_Comm reversed;
    MPI_Request request;
    MPI_Status status;
    join_world();
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Comm_rank(reversed, &own);
    gate("start", rank);
    MPI_Issend(&own, 1, MPI_INT, (own + 1) % ranks, 0, reversed, &request);
    MPI_Recv(&in, 1, MPI_INT, MPI_ANY_SOURCE, 0, reversed, &status);
    MPI_Wait(&request, &status);
    MPI_Barrier(reversed);
    gate("stop", rank);
    return leave_world();
}
