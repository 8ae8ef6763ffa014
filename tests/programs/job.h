// What the MPI programs share: how they begin, and a ledger of the calls that the report has to show.
#pragma once

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stage.h"

#define WORLD MPI_COMM_WORLD

static int rank, ranks;

static inline void join_world(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
}

struct entry {
    const char *call;
    double count, sent, received;
};

static struct entry ledger[128];

// Books one call under its name, less the `_c` of a large-count form.
static inline void book(const char *call, double sent, double received) {
    size_t length = strlen(call);
    if (strcmp(call + length - 2, "_c") == 0)
        length -= 2;
    struct entry *entry = ledger;
    while (entry->call && (strlen(entry->call) != length || strncmp(entry->call, call, length) != 0))
        entry++;
    if (!entry->call)
        entry->call = strndup(call, length);
    entry->count += 1;
    entry->sent += sent;
    entry->received += received;
}

// Makes a call, and books it with the bytes that it sends and receives.
#define MOVE(sent, received, call, ...)                                                                        \
    (book(#call, sent, received), require(call(__VA_ARGS__) == MPI_SUCCESS, #call " succeeds"))
// The same for a call without a payload.
#define CALL(call, ...) MOVE(0, 0, call, __VA_ARGS__)

static inline void note_figure(const char *call, const char *figure, double value) {
    char name[96];
    snprintf(name, sizeof name, "%s.%s", call, figure);
    note(name, value, rank);
}

// Finalizes, and hands the ledger to the test.
static inline int leave_world(void) {
    // Over TCP, MPICH 4.0 hangs if a rank finalizes while another has yet to return from its last call.
    const char *transports = getenv("UCX_TLS");
    if (transports && strstr(transports, "tcp"))
        usleep(20000);
    MPI_Finalize();
    for (struct entry *entry = ledger; entry->call; entry++) {
        note_figure(entry->call, "count", entry->count);
        note_figure(entry->call, "bytes_sent", entry->sent);
        note_figure(entry->call, "bytes_received", entry->received);
    }
    return 0;
}
