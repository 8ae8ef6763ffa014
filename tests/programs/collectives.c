// Three ranks make each collective call of the group that the argument names, blocking and not.
// Where MPI ignores an argument, it is null, so a tracer that reads it anyway gets a wrong size.
#include <unistd.h>

#include "job.h"

enum { RANKS = 3, ROOT = 1 };

static int out[1024], in[1024];
static const int counts[RANKS] = {2, 3, 5}, offsets[RANKS] = {0, 64, 128};
static int is_root;

#define BOTH(sent, received, blocking, nonblocking, ...)                                                       \
    do {                                                                                                       \
        MPI_Request request;                                                                                   \
        MPI_Status status;                                                                                     \
        MOVE(sent, received, blocking, __VA_ARGS__);                                                           \
        MOVE(sent, received, nonblocking, __VA_ARGS__, &request);                                              \
        CALL(MPI_Wait, &request, &status);                                                                     \
    } while (0)

static void regular(void) {
    MPI_Datatype root_type = is_root ? MPI_INT : MPI_DATATYPE_NULL;
    BOTH(0, 0, MPI_Barrier, MPI_Ibarrier, WORLD);
    BOTH(is_root * 28, !is_root * 28, MPI_Bcast, MPI_Ibcast, in, 7, MPI_INT, ROOT, WORLD);
    BOTH(44, is_root * 44, MPI_Reduce, MPI_Ireduce, out, in, 11, MPI_INT, MPI_SUM, ROOT, WORLD);
    BOTH(104, 104, MPI_Allreduce, MPI_Iallreduce, out, in, 13, MPI_DOUBLE, MPI_MAX, WORLD);
    BOTH(68, 68, MPI_Scan, MPI_Iscan, out, in, 17, MPI_INT, MPI_SUM, WORLD);
    BOTH(76, rank > 0 ? 76 : 0, MPI_Exscan, MPI_Iexscan, out, in, 19, MPI_INT, MPI_SUM, WORLD);
    BOTH(92, is_root * RANKS * 92, MPI_Gather, MPI_Igather, out, 23, MPI_INT, in, 23, root_type, ROOT, WORLD);
    BOTH(is_root * RANKS * 116, 116, MPI_Scatter, MPI_Iscatter, out, 29, root_type, in, 29, MPI_INT, ROOT, WORLD);
    BOTH(124, RANKS * 124, MPI_Allgather, MPI_Iallgather, out, 31, MPI_INT, in, 31, MPI_INT, WORLD);
    BOTH(RANKS * 148, RANKS * 148, MPI_Alltoall, MPI_Ialltoall, out, 37, MPI_INT, in, 37, MPI_INT, WORLD);
    BOTH(RANKS * 164, 164, MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, out, in, 41, MPI_INT, MPI_SUM, WORLD);
}

static void varying(void) {
    const int mine = counts[rank], mine_from_each[RANKS] = {mine, mine, mine};
    const int *root_counts = is_root ? counts : NULL;
    BOTH(4 * mine, is_root * 40, MPI_Gatherv, MPI_Igatherv, out, mine, MPI_INT, in, root_counts, offsets, MPI_INT,
         ROOT, WORLD);
    BOTH(is_root * 40, 4 * mine, MPI_Scatterv, MPI_Iscatterv, out, root_counts, offsets, MPI_INT, in, mine, MPI_INT,
         ROOT, WORLD);
    BOTH(4 * mine, 40, MPI_Allgatherv, MPI_Iallgatherv, out, mine, MPI_INT, in, counts, offsets, MPI_INT, WORLD);
    BOTH(40, RANKS * 4 * mine, MPI_Alltoallv, MPI_Ialltoallv, out, counts, offsets, MPI_INT, in, mine_from_each,
         offsets, MPI_INT, WORLD);
    BOTH(40, 4 * mine, MPI_Reduce_scatter, MPI_Ireduce_scatter, out, in, counts, MPI_INT, MPI_SUM, WORLD);

    const MPI_Datatype types[RANKS] = {MPI_CHAR, MPI_INT, MPI_DOUBLE};
    const MPI_Datatype my_types[RANKS] = {types[rank], types[rank], types[rank]};
    const int bytes[RANKS] = {2, 12, 40};
    BOTH(54, RANKS * bytes[rank], MPI_Alltoallw, MPI_Ialltoallw, out, counts, offsets, types, in, mine_from_each,
         offsets, my_types, WORLD);
}

#define IN_PLACE MPI_IN_PLACE, 0, MPI_DATATYPE_NULL

static void in_place(void) {
    const int same[RANKS] = {7, 7, 7};
    BOTH(44, 44, MPI_Allreduce, MPI_Iallreduce, MPI_IN_PLACE, in, 11, MPI_INT, MPI_SUM, WORLD);
    BOTH(52, RANKS * 52, MPI_Allgather, MPI_Iallgather, IN_PLACE, in, 13, MPI_INT, WORLD);
    BOTH(RANKS * 68, RANKS * 68, MPI_Alltoall, MPI_Ialltoall, IN_PLACE, in, 17, MPI_INT, WORLD);
    BOTH(4 * counts[rank], 40, MPI_Allgatherv, MPI_Iallgatherv, IN_PLACE, in, counts, offsets, MPI_INT, WORLD);
    MOVE(84, 84, MPI_Alltoallv, MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, in, same, offsets, MPI_INT, WORLD);
    if (is_root) {
        MOVE(76, RANKS * 76, MPI_Gather, IN_PLACE, in, 19, MPI_INT, ROOT, WORLD);
        MOVE(RANKS * 92, 92, MPI_Scatter, out, 23, MPI_INT, IN_PLACE, ROOT, WORLD);
    } else {
        MOVE(76, 0, MPI_Gather, out, 19, MPI_INT, NULL, 0, MPI_DATATYPE_NULL, ROOT, WORLD);
        MOVE(0, 92, MPI_Scatter, NULL, 0, MPI_DATATYPE_NULL, in, 23, MPI_INT, ROOT, WORLD);
    }
}

// Each rank has two neighbours, so the communicator's size is the wrong factor.
static void neighbours(MPI_Comm ring) {
    const int same[2] = {7, 7};
    const MPI_Aint wide_offsets[2] = {0, 128};
    const MPI_Datatype types[2] = {MPI_DOUBLE, MPI_DOUBLE};
    BOTH(12, 24, MPI_Neighbor_allgather, MPI_Ineighbor_allgather, out, 3, MPI_INT, in, 3, MPI_INT, ring);
    BOTH(40, 40, MPI_Neighbor_alltoall, MPI_Ineighbor_alltoall, out, 5, MPI_INT, in, 5, MPI_INT, ring);
    BOTH(28, 56, MPI_Neighbor_allgatherv, MPI_Ineighbor_allgatherv, out, 7, MPI_INT, in, same, offsets, MPI_INT, ring);
    BOTH(56, 56, MPI_Neighbor_alltoallv, MPI_Ineighbor_alltoallv, out, same, offsets, MPI_INT, in, same, offsets,
         MPI_INT, ring);
    BOTH(112, 112, MPI_Neighbor_alltoallw, MPI_Ineighbor_alltoallw, out, same, wide_offsets, types, in, same,
         wide_offsets, types, ring);
}

int main(int argc, char **argv) {
    MPI_Comm ring;
    join_world();
    require(argc == 2 && ranks == RANKS, "there are three ranks, and a group is named");
    is_root = rank == ROOT;
    MPI_Cart_create(WORLD, 1, (int[]){RANKS}, (int[]){1}, 0, &ring);
    gate("start", rank);
    if (strcmp(argv[1], "regular") == 0)
        regular();
    else if (strcmp(argv[1], "varying") == 0)
        varying();
    else if (strcmp(argv[1], "in-place") == 0)
        in_place();
    else
        neighbours(ring);
    // The tracer reads the topology from memory, so the communicator has to outlive its first use a little.
    usleep(300000);
    return leave_world();
}
