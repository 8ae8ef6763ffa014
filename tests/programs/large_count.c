// Two ranks mix MPI-4's large-count forms with the plain ones.
#include <sys/mman.h>

#include "job.h"

static int out[256], in[256];

// A broadcast to nobody never touches its buffer, so a count beyond 32 bits costs no memory.
static void beyond_32_bits(void) {
    const MPI_Count count = 5000000000;
    void *huge = mmap(NULL, count, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(huge != MAP_FAILED, "there is address space");
    MOVE(count, 0, MPI_Bcast_c, huge, count, MPI_BYTE, 0, MPI_COMM_SELF);
}

int main(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    join_world();
    const int peer = 1 - rank;
    gate("start", rank);
    if (rank == 0) {
        MOVE(12, 0, MPI_Send_c, out, 3, MPI_INT, peer, 0, WORLD);
        MOVE(20, 0, MPI_Send, out, 5, MPI_INT, peer, 0, WORLD);
    } else {
        MOVE(0, 12, MPI_Recv, in, 256, MPI_INT, peer, 0, WORLD, statuses);
        MOVE(0, 20, MPI_Recv_c, in, 256, MPI_INT, peer, 0, WORLD, statuses);
    }
    MOVE(0, 28, MPI_Irecv_c, in, 256, MPI_INT, peer, 0, WORLD, &requests[0]);
    MOVE(28, 0, MPI_Isend_c, out, 7, MPI_INT, peer, 0, WORLD, &requests[1]);
    CALL(MPI_Waitall, 2, requests, statuses);
    MOVE(44, 44, MPI_Allreduce_c, out, in, 11, MPI_INT, MPI_SUM, WORLD);

    const MPI_Count counts[2] = {13, 17}, mine[2] = {counts[rank], counts[rank]};
    const MPI_Aint offsets[2] = {0, 64};
    MOVE(120, 8 * counts[rank], MPI_Alltoallv_c, out, counts, offsets, MPI_INT, in, mine, offsets, MPI_INT, WORLD);
    beyond_32_bits();
    return leave_world();
}
