// Rank 0 stays 20 messages ahead of rank 1 for ever, so the latest send is never a receive's partner.
#include "job.h"

int main(void) {
    int value = 0;
    join_world();
    for (int ahead = 0; rank == 0 && ahead < 20; ahead++)
        MPI_Send(&value, 1, MPI_INT, 1, 0, WORLD);
    gate("start", rank);
    while (!is_open("never")) {
        spin(0.01);
        if (rank == 0)
            MPI_Send(&value, 1, MPI_INT, 1, 0, WORLD);
        MPI_Barrier(WORLD);
        if (rank == 1)
            MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
    return leave_world();
}
