// sharing MODE [SECONDS]: two threads, each on a CPU of its own, use memory in one of many ways.
#define _GNU_SOURCE
#include <malloc.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stage.h"

#define NAMED __attribute__((noinline, noclone))
#define ALIGNED __attribute__((aligned(64)))

enum { LINE = 64, BATCH = 20000, STREAMED = 8 << 20 };
static const double TURN_S = 0.1;

typedef volatile long counter;

struct pair {
    counter first, second;
};

static struct pair tallies ALIGNED;
static counter total ALIGNED;
static counter partial[2] ALIGNED;
static struct {
    counter value ALIGNED;
} padded[2];

static double start_s, end_s;
static void *volatile kept;

NAMED static void bump(counter *it) {
    for (int step = 0; step < BATCH; step++)
        __atomic_fetch_add(it, 1, __ATOMIC_RELAXED); // @bump
}

NAMED static void increment(counter *it) {
    for (int step = 0; step < BATCH; step++)
        *it += 1; // @increment
}

NAMED static void peek(counter *it) {
    for (int step = 0; step < BATCH; step++)
        (void)*it;
}

static void glance(counter *it) {
    *it += 1;
    spin(1e-3);
}

static void bump_in_turn(counter *it) {
    int is_first = it == &tallies.first;
    if ((int)((now() - start_s) / TURN_S) % 2 == is_first)
        bump(it);
}

NAMED static void stream(counter *half) {
    for (long index = 0; index < STREAMED; index += 8)
        half[index] += 1; // @stream
}

// The two threads never run at once, so the block that each gets is its own.
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static void bump_own_block(counter *unused) {
    (void)unused;
    pthread_mutex_lock(&turn);
    counter *own = calloc(1, 4096); // @own
    for (double until = now() + 0.004; now() < until;)
        bump(own);
    free((void *)own);
    pthread_mutex_unlock(&turn);
    usleep(500);
}

// The same, among so many allocations that their probes are shed.
static void bump_own_unseen_block(counter *unused) {
    pthread_mutex_lock(&turn);
    for (int step = 0; step < 100; step++)
        free(kept = malloc(100));
    pthread_mutex_unlock(&turn);
    bump_own_block(unused);
}

struct task {
    void (*work)(counter *);
    counter *on;
    int place;
};

static void pin(int place) {
    cpu_set_t allowed, one;
    sched_getaffinity(getppid(), sizeof allowed, &allowed);
    require(CPU_COUNT(&allowed) >= 2, "there are two CPUs");
    int cpu = -1;
    for (int found = 0; found <= place; found += CPU_ISSET(cpu, &allowed) != 0)
        cpu++;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
}

static void *perform(void *argument) {
    struct task task = *(struct task *)argument;
    pin(task.place);
    note(task.place ? "second" : "first", gettid(), 0);
    while (now() < end_s)
        task.work(task.on);
    return NULL;
}

static void race(void (*first)(counter *), counter *one, void (*second)(counter *), counter *other) {
    struct task tasks[] = {{first, one, 0}, {second, other, 1}};
    pthread_t threads[2];
    for (int index = 0; index < 2; index++)
        pthread_create(&threads[index], NULL, perform, &tasks[index]);
    for (int index = 0; index < 2; index++)
        pthread_join(threads[index], NULL);
}

// Blocks are aligned to 16 bytes, so the two counters are always on one line.
static void bump_both(struct pair *pair) { race(bump, &pair->first, bump, &pair->second); }

NAMED static struct pair *make_pair(void) {
    return kept = calloc(1, sizeof(struct pair)); // @make_pair
}

NAMED static counter *make_counter(void) {
    return kept = malloc(sizeof(counter)); // @make_counter
}

NAMED static struct pair *grow(void *block) {
    return kept = realloc(block, 2000); // @grow
}

NAMED static struct pair *align(void) {
    void *block = NULL;
    require(posix_memalign(&block, LINE, LINE) == 0, "there is memory"); // @align
    return block;
}

// calloc leaves a block of this size to memset.
NAMED static struct pair *clear(void) { return kept = calloc(1, 4096); }

NAMED static void *map(size_t bytes) {
    return kept = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); // @map
}

NAMED static counter *make_array(void) {
    return kept = calloc(2 * STREAMED, sizeof(counter)); // @make_array
}

static void neighbours(void) {
    counter *one = make_counter(), *other = make_counter();
    while ((uintptr_t)one / LINE != (uintptr_t)other / LINE)
        one = other, other = make_counter();
    race(bump, one, bump, other);
}

NAMED static void sum_in_parallel(void) {
#pragma omp parallel num_threads(2)
    {
        int own = omp_get_thread_num();
        pin(own);
        while (now() < end_s)
            for (int step = 0; step < BATCH; step++)
                partial[own] += step; // @partial
    }
}

// A block is freed, and its address is given to another.
static struct pair *reuse(int churns) {
    counter *former = make_counter();
    for (int step = 0; step < churns; step++)
        free(kept = malloc(100));
    free((void *)former);
    struct pair *pair = kept = malloc(sizeof *pair); // @reuse
    require((void *)pair == former, "the address is reused");
    return pair;
}

int main(int argc, char **argv) {
    require(argc >= 2, "there is a mode");
#define MODE(name) (strcmp(argv[1], name) == 0)
    struct pair *early = make_pair(), local ALIGNED = {0, 0};
    mallopt(M_ARENA_MAX, 1);
    gate("start", 0);
    start_s = now();
    end_s = start_s + (argc > 2 ? atof(argv[2]) : 1);

    if MODE ("global")
        race(increment, &tallies.first, increment, &tallies.second);
    else if MODE ("heap")
        bump_both(make_pair());
    else if MODE ("neighbours")
        neighbours();
    else if MODE ("openmp")
        sum_in_parallel();
    else if MODE ("reader")
        race(bump, &tallies.first, peek, &tallies.second);
    else if MODE ("true")
        race(bump, &total, bump, &total);
    else if MODE ("stack")
        bump_both(&local);
    else if MODE ("grown")
        bump_both(grow(make_pair()));
    else if MODE ("aligned")
        bump_both(align());
    else if MODE ("cleared")
        bump_both(clear());
    else if MODE ("mapped")
        bump_both(map(4096));
    else if MODE ("early")
        bump_both(early);
    else if MODE ("successor")
        bump_both(reuse(0));
    else if MODE ("unseen_successor")
        bump_both(reuse(1000000));
    else if MODE ("padded")
        race(bump, &padded[0].value, bump, &padded[1].value);
    else if MODE ("read_only")
        race(peek, &tallies.first, peek, &tallies.second);
    else if MODE ("in_turn")
        race(bump_in_turn, &tallies.first, bump_in_turn, &tallies.second);
    else if MODE ("rare")
        race(bump, &tallies.first, glance, &tallies.second);
    else if MODE ("reused")
        race(bump_own_block, NULL, bump_own_block, NULL);
    else if MODE ("unseen_reused")
        race(bump_own_unseen_block, NULL, bump_own_unseen_block, NULL);
    else if MODE ("unseen_true") {
        counter *both = &reuse(1000000)->first;
        race(bump, both, bump, both);
    } else if MODE ("streaming") {
        counter *array = make_array();
        race(stream, array, stream, array + STREAMED);
    } else
        require(0, "the mode is known");
    return 0;
}
