// Two ranks complete receives with each of the Wait and Test calls, and find messages with each of the Probe calls.
#include <unistd.h>

#include "job.h"

enum { FEW = 3, MANY = 40, ROOM = 256 };

static char out[ROOM], in[MANY][ROOM];
static MPI_Request requests[MANY];
static MPI_Status statuses[MANY];
static int peer, done, which[MANY];

// Polls gently, so that the count stays far below a flood.
#define POLL(...)                                                                                              \
    for (done = 0; !done; usleep(200))                                                                         \
    CALL(__VA_ARGS__)

// Leaves `count` receives pending. No two messages of the program have the same size.
static void post(int count) {
    static int size;
    for (int i = 0; i < count; i++)
        MOVE(0, size + i + 1, MPI_Irecv, in[i], ROOM, MPI_BYTE, peer, i, WORLD, &requests[i]);
    for (int i = count - 1; i >= 0; i--)
        MOVE(size + i + 1, 0, MPI_Send, out, size + i + 1, MPI_BYTE, peer, i, WORLD);
    size += count;
}

static void waits(void) {
    post(1);
    CALL(MPI_Wait, requests, statuses);
    CALL(MPI_Wait, requests, statuses);
    post(MANY);
    CALL(MPI_Waitall, MANY, requests, statuses);
    post(FEW);
    for (int i = 0; i < FEW; i++)
        CALL(MPI_Waitany, FEW, requests, which, statuses);
    post(FEW);
    for (int left = FEW; left > 0; left -= done)
        CALL(MPI_Waitsome, FEW, requests, &done, which, statuses);
}

static void tests(void) {
    post(1);
    POLL(MPI_Test, requests, &done, statuses);
    post(FEW);
    POLL(MPI_Testall, FEW, requests, &done, statuses);
    post(FEW);
    for (int i = 0; i < FEW; i++)
        POLL(MPI_Testany, FEW, requests, which, &done, statuses);
    post(FEW);
    for (int left = FEW; left > 0; left -= done)
        POLL(MPI_Testsome, FEW, requests, &done, which, statuses);
}

static void probes(void) {
    MPI_Request sends[4];
    MPI_Message message;
    for (int tag = 0; tag < 4; tag++)
        MOVE(200 + tag, 0, MPI_Isend, out, 200 + tag, MPI_BYTE, peer, tag, WORLD, &sends[tag]);
    CALL(MPI_Probe, peer, 0, WORLD, statuses);
    MOVE(0, 200, MPI_Recv, in, ROOM, MPI_BYTE, peer, 0, WORLD, statuses);
    POLL(MPI_Iprobe, peer, 1, WORLD, &done, statuses);
    MOVE(0, 201, MPI_Recv, in, ROOM, MPI_BYTE, peer, 1, WORLD, statuses);
    CALL(MPI_Mprobe, peer, 2, WORLD, &message, statuses);
    MOVE(0, 202, MPI_Mrecv, in, ROOM, MPI_BYTE, &message, statuses);
    POLL(MPI_Improbe, peer, 3, WORLD, &done, &message, statuses);
    MOVE(0, 203, MPI_Imrecv, in, ROOM, MPI_BYTE, &message, requests);
    CALL(MPI_Wait, requests, statuses);
    CALL(MPI_Waitall, 4, sends, statuses);
}

static void cancelled(void) {
    CALL(MPI_Irecv, in, ROOM, MPI_BYTE, peer, 999, WORLD, requests);
    CALL(MPI_Cancel, requests);
    CALL(MPI_Wait, requests, statuses);
}

int main(void) {
    join_world();
    peer = 1 - rank;
    gate("start", rank);
    waits();
    tests();
    probes();
    cancelled();
    return leave_world();
}
