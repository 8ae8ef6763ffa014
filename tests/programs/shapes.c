// usage: shapes SHAPE ITERATIONS STEPS BYTES
// Repeats one pattern of communication, with so many steps of computing an iteration, and times itself.
#include <stdlib.h>

#include "job.h"
#include "work.h"

enum { MOST_PEERS = 6 };

static long iterations, steps;
static int bytes;
static char *outgoing, *incoming;

// Also reads what came, and writes what will go.
static void compute(long amount, int blocks) {
    unsigned long state = 1;
    for (long step = 0; step < amount; step++)
        STEP(state);
    for (long at = 0; at < (long)blocks * bytes; at += 64)
        outgoing[at] = (char)(incoming[at] + 1);
}

static void exchange(const int *peers, int count) {
    MPI_Request requests[2 * MOST_PEERS];
    for (int side = 0; side < count; side++)
        MPI_Irecv(incoming + side * bytes, bytes, MPI_BYTE, peers[side], side ^ 1, WORLD, &requests[side]);
    for (int side = 0; side < count; side++)
        MPI_Isend(outgoing + side * bytes, bytes, MPI_BYTE, peers[side], side, WORLD, &requests[count + side]);
    MPI_Status statuses[2 * MOST_PEERS];
    MPI_Waitall(2 * count, requests, statuses);
}

static void stencil(int dimensions) {
    int sides[3] = {0, 0, 0}, peers[MOST_PEERS], stride = ranks;
    MPI_Dims_create(ranks, dimensions, sides);
    for (int axis = 0; axis < dimensions; axis++) {
        int side = sides[axis], own = rank / (stride /= side) % side;
        peers[2 * axis] = rank + ((own + side - 1) % side - own) * stride;
        peers[2 * axis + 1] = rank + ((own + 1) % side - own) * stride;
    }
    for (long iteration = 1; iteration <= iterations; iteration++) {
        compute(steps, 2 * dimensions);
        exchange(peers, 2 * dimensions);
        if (iteration % 10 == 5)
            MPI_Allreduce(MPI_IN_PLACE, &(double){1}, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    }
}

static void all_to_all(long count, long amount) {
    for (long iteration = 0; iteration < count; iteration++) {
        compute(amount, ranks);
        MPI_Alltoall(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, WORLD);
    }
}

static void pipeline(void) {
    for (long iteration = 0; iteration < iterations; iteration++) {
        if (rank > 0)
            MPI_Recv(incoming, bytes, MPI_BYTE, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
        compute(steps, 1);
        if (rank + 1 < ranks)
            MPI_Send(outgoing, bytes, MPI_BYTE, rank + 1, 0, WORLD);
    }
}

static void ping_pong(void) {
    for (long half = 0; half < 2 * iterations; half += 2) {
        if (rank == 1)
            MPI_Recv(incoming, bytes, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        compute(steps, 0);
        MPI_Send(outgoing, bytes, MPI_BYTE, 1 - rank, 0, WORLD);
        if (rank == 0)
            MPI_Recv(incoming, bytes, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
    }
}

// Computes while its messages are under way.
static void overlap(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    for (long iteration = 0; iteration < iterations; iteration++) {
        MPI_Irecv(incoming, bytes, MPI_BYTE, 1 - rank, 0, WORLD, &requests[0]);
        MPI_Isend(outgoing, bytes, MPI_BYTE, 1 - rank, 0, WORLD, &requests[1]);
        compute(steps, 0);
        MPI_Waitall(2, requests, statuses);
    }
}

static void polling(void) {
    for (long iteration = 0; iteration < iterations; iteration++) {
        for (int has_come = rank == 0; !has_come;)
            MPI_Iprobe(0, 0, WORLD, &has_come, MPI_STATUS_IGNORE);
        compute(rank == 0 ? steps : 0, 0);
        MPI_Sendrecv(outgoing, bytes, MPI_BYTE, 1 - rank, 0, incoming, bytes, MPI_BYTE, 1 - rank, 0, WORLD,
                     MPI_STATUS_IGNORE);
    }
}

static void master_and_workers(void) {
    MPI_Status status;
    for (long task = 0; task < iterations * (rank == 0 ? ranks - 1 : 1); task++) {
        if (rank == 0) {
            MPI_Recv(incoming, bytes, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, &status);
            MPI_Send(outgoing, bytes, MPI_BYTE, status.MPI_SOURCE, 0, WORLD);
        } else {
            compute(steps, 1);
            MPI_Sendrecv(outgoing, bytes, MPI_BYTE, 0, 0, incoming, bytes, MPI_BYTE, 0, 0, WORLD, &status);
        }
    }
}

// Has the ranks of each parity make every kind of collective, and then all ranks.
static void collectives(void) {
    MPI_Comm groups[2] = {MPI_COMM_NULL, WORLD};
    MPI_Comm_split(WORLD, rank % 2, rank, &groups[0]);
    for (long iteration = 0; iteration < iterations; iteration++) {
        MPI_Comm group = groups[iteration % 2];
        compute(steps, 1);
        MPI_Bcast(outgoing, bytes, MPI_BYTE, 1, group);
        MPI_Reduce(outgoing, incoming, bytes, MPI_BYTE, MPI_BOR, 0, group);
        MPI_Scatter(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, 0, group);
        MPI_Gather(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, 1, group);
        MPI_Allgather(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, group);
        MPI_Reduce_scatter_block(outgoing, incoming, bytes, MPI_BYTE, MPI_BOR, group);
        MPI_Barrier(group);
    }
}

// Three times over: a halo exchange, and then half as many all-to-alls of four times the work.
static void two_phases(void) {
    double times[2] = {0, 0};
    for (int round = 0; round < 3; round++) {
        double start = MPI_Wtime();
        stencil(1);
        double middle = MPI_Wtime();
        all_to_all(iterations / 2, 4 * steps);
        times[0] += middle - start;
        times[1] += MPI_Wtime() - middle;
    }
    note("halo_s", times[0], rank);
    note("all_to_all_s", times[1], rank);
}

int main(int count, char **words) {
    join_world();
    double start = MPI_Wtime();
    require(count == 5, "four arguments");
    const char *shape = words[1];
    iterations = atol(words[2]), steps = atol(words[3]), bytes = atoi(words[4]);
    outgoing = calloc(MOST_PEERS + (size_t)ranks, (size_t)bytes);
    incoming = calloc(MOST_PEERS + (size_t)ranks, (size_t)bytes);
    if (strncmp(shape, "halo_", 5) == 0)
        stencil(atoi(shape + 5));
    else if (strcmp(shape, "all_to_all") == 0)
        all_to_all(iterations, steps);
    else if (strcmp(shape, "imbalance") == 0)
        all_to_all(iterations, rank == 0 ? steps : steps / 8);
    else if (strcmp(shape, "pipeline") == 0)
        pipeline();
    else if (strcmp(shape, "ping_pong") == 0)
        ping_pong();
    else if (strcmp(shape, "overlap") == 0)
        overlap();
    else if (strcmp(shape, "polling") == 0)
        polling();
    else if (strcmp(shape, "master") == 0)
        master_and_workers();
    else if (strcmp(shape, "collectives") == 0)
        collectives();
    else
        two_phases();
    note("elapsed_s", MPI_Wtime() - start, rank);
    return leave_world();
}
