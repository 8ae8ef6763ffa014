// Two ranks use every send mode. Receives post more room than the message needs, so only the status tells its size.
#include "job.h"

enum { ROOM = 100000 };

static int out[ROOM], in[ROOM], peer;
static MPI_Request request, pair[2];
static MPI_Status status, statuses[2];

static void blocking(void) {
    for (int i = 0; i < 5; i++) {
        if (rank == 0) {
            MOVE(12, 0, MPI_Send, out, 3, MPI_INT, peer, 0, WORLD);
            MOVE(40, 0, MPI_Ssend, out, 5, MPI_DOUBLE, peer, 0, WORLD);
            MOVE(7, 0, MPI_Bsend, out, 7, MPI_CHAR, peer, 0, WORLD);
        } else {
            MOVE(0, 12, MPI_Recv, in, ROOM, MPI_INT, peer, 0, WORLD, &status);
            MOVE(0, 40, MPI_Recv, in, 100, MPI_DOUBLE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
            MOVE(0, 7, MPI_Recv, in, 100, MPI_CHAR, peer, 0, WORLD, &status);
        }
    }
    if (rank == 0)
        MOVE(4 * ROOM, 0, MPI_Send, out, ROOM, MPI_INT, peer, 0, WORLD);
    else
        MOVE(0, 4 * ROOM, MPI_Recv, in, ROOM, MPI_INT, peer, 0, WORLD, &status);
}

static void ready(void) {
    MOVE(0, 22, MPI_Irecv, in, 100, MPI_SHORT, peer, 1, WORLD, &pair[0]);
    MOVE(0, 26, MPI_Irecv, in + 100, 100, MPI_SHORT, peer, 2, WORLD, &pair[1]);
    CALL(MPI_Barrier, WORLD);
    MOVE(22, 0, MPI_Rsend, out, 11, MPI_SHORT, peer, 1, WORLD);
    MOVE(26, 0, MPI_Irsend, out, 13, MPI_SHORT, peer, 2, WORLD, &request);
    CALL(MPI_Wait, &request, &status);
    CALL(MPI_Waitall, 2, pair, statuses);
}

#define EXCHANGE(call, count)                                                                                  \
    MOVE(0, 4 * count, MPI_Irecv, in, ROOM, MPI_INT, peer, 3, WORLD, &pair[0]);                                \
    MOVE(4 * count, 0, call, out, count, MPI_INT, peer, 3, WORLD, &pair[1]);                                   \
    CALL(MPI_Waitall, 2, pair, statuses)

static void nonblocking(void) {
    for (int i = 0; i < 3; i++) {
        EXCHANGE(MPI_Isend, 17);
        EXCHANGE(MPI_Issend, 19);
        EXCHANGE(MPI_Ibsend, 23);
    }
}

static void combined(void) {
    int mine = 29 + rank, theirs = 29 + peer;
    MOVE(4 * mine, 4 * theirs, MPI_Sendrecv, out, mine, MPI_INT, peer, 4, in, ROOM, MPI_INT, peer, 4, WORLD, &status);
    MOVE(124, 124, MPI_Sendrecv_replace, in, 31, MPI_INT, peer, 5, peer, 5, WORLD, &status);
}

// Nothing moves to or from MPI_PROC_NULL, nor in an empty message.
static void empty(void) {
    CALL(MPI_Send, out, 37, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    CALL(MPI_Recv, in, 37, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    CALL(MPI_Sendrecv, out, 0, MPI_INT, peer, 6, in, ROOM, MPI_INT, peer, 6, WORLD, &status);
}

int main(void) {
    static char buffered[1 << 16];
    join_world();
    MPI_Buffer_attach(buffered, sizeof buffered);
    peer = 1 - rank;
    gate("start", rank);
    blocking();
    ready();
    nonblocking();
    combined();
    empty();
    return leave_world();
}
