// off_cpu WAY: a process without MPI computes for a while, then stays off its CPU in the given way, and times both.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "stage.h"
#include "work.h"

enum { AWAY_US = 500000 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int is_held;
static int ends[2];

static void *hold_lock(void *unused) {
    pthread_mutex_lock(&mutex);
    is_held = 1;
    usleep(AWAY_US);
    pthread_mutex_unlock(&mutex);
    return unused;
}

static void wait_for_lock(void) {
    pthread_t holder;
    pthread_create(&holder, NULL, hold_lock, NULL);
    while (!is_held)
        sched_yield();
    pthread_mutex_lock(&mutex);
}

static void *write_late(void *unused) {
    usleep(AWAY_US);
    require(write(ends[1], "", 1) == 1, "a byte is written");
    return unused;
}

static void wait_for_byte(void) {
    pthread_t writer;
    char byte;
    pthread_create(&writer, NULL, write_late, NULL);
    require(read(ends[0], &byte, 1) == 1, "a byte is read");
}

int main(int argc, char **argv) {
    require(argc == 2, "a way is given");
    const char *way = argv[1];
    require((strcmp(way, "pipe") == 0 ? pipe(ends) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) == 0, "there is a channel");
    gate("start", 0);
    const double cpu_before = cpu_now();
    WORK_FOR(cpu_now, 0.2);
    const double left = now();
    if (strcmp(way, "sleep") == 0)
        usleep(AWAY_US);
    else if (strcmp(way, "lock") == 0)
        wait_for_lock();
    else
        wait_for_byte();
    note("away_s", now() - left, 0);
    note("cpu_s", cpu_now() - cpu_before, 0);
    return 0;
}
