// allocating heap|sharing: two threads. The meter's reading is the first one's undisturbed nanoseconds, as
// in paced.c. With `heap`, that thread makes and frees a million blocks a second; with `sharing`, both
// keep updating one cache line.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "meter.h"

enum { BLOCK_EVERY_NS = 1000 };

static void *volatile kept;
static long counts[2] __attribute__((aligned(64)));
static int shares;

static void *accompany(void *unused) {
    for (long own = 0;;)
        __atomic_fetch_add(shares ? &counts[1] : &own, 1, __ATOMIC_RELAXED);
    return unused;
}

int main(int argc, char **argv) {
    require(argc == 2, "the argument is heap or sharing");
    shares = strcmp(argv[1], "sharing") == 0;
    struct meter *meter = open_meter(0);
    gate("start", 0);
    pthread_t thread;
    require(pthread_create(&thread, NULL, accompany, NULL) == 0, "a thread starts");

    uint64_t undisturbed = 0, next_block = 0;
    for (uint64_t before = clock_ns(CLOCK_MONOTONIC);;) {
        if (shares) {
            __atomic_fetch_add(&counts[0], 1, __ATOMIC_RELAXED);
        } else if (undisturbed >= next_block) {
            free(kept = malloc(100));
            next_block += BLOCK_EVERY_NS;
        }
        uint64_t after = clock_ns(CLOCK_MONOTONIC);
        if (after - before <= LONGEST_UNDISTURBED_STEP_NS)
            meter->reading = undisturbed += after - before;
        before = after;
    }
}
