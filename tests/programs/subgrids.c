// Two ranks exchange on a part of a grid that lasts, and reduce on hundreds of parts that are freed at once.
#include "job.h"

int main(void) {
    const int sides[2] = {2, 1}, periods[2] = {0, 0}, kept[2] = {1, 0};
    MPI_Comm grid, lasting, brief;
    int value = 0;
    join_world();
    gate("start", rank);
    MPI_Cart_create(WORLD, 2, sides, periods, 0, &grid);
    MPI_Cart_sub(grid, kept, &lasting);
    for (int round = 0; round < 300; round++) {
        MPI_Sendrecv_replace(&value, 1, MPI_INT, 1 - rank, 0, 1 - rank, 0, lasting, MPI_STATUS_IGNORE);
        MPI_Cart_sub(grid, kept, &brief);
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MAX, brief);
        MPI_Comm_free(&brief);
    }
    return leave_world();
}
