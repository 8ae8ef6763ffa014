// restless MODE: gives the kernel something to count.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stage.h"

enum { PAGES = 5000, BLOCKS = 64, MOVES = 100 };

static void touch_pages(void) {
    char *memory = mmap(NULL, PAGES * 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, PAGES * 4096, MADV_NOHUGEPAGE);
    for (int page = 0; page < PAGES; page++)
        memory[page * 4096] = 1;
}

__attribute__((noipa)) static void checkpoint(void) {
    static char block[1 << 20];
    const int file = open("checkpoint", O_RDWR | O_CREAT, 0600);
    const double start = now();
    int rounds = 0;
    for (; now() < start + 1.5; rounds++)
        require(pwrite(file, block, sizeof block, rounds % BLOCKS * sizeof block) > 0 && fsync(file) == 0, "it writes");
    require(pread(file, block, sizeof block, 0) > 0, "it reads");
    note("file_s", now() - start, 0);
    note("written", (double)rounds * sizeof block, 0);
}

static void *push_around(void *unused) {
    cpu_set_t all, one;
    sched_getaffinity(0, sizeof all, &all);
    for (int move = 0; move < MOVES; move++) {
        CPU_ZERO(&one);
        CPU_SET(move % 2, &one);
        require(sched_setaffinity(getpid(), sizeof one, &one) == 0, "there are two CPUs");
        sched_setaffinity(getpid(), sizeof all, &all);
        usleep(10000);
    }
    return unused;
}

static void wander(void) {
    pthread_t pusher;
    pthread_create(&pusher, NULL, push_around, NULL);
    while (pthread_tryjoin_np(pusher, NULL) != 0)
        spin(0.001);
}

static void compute(void) {
    const double start = now(), cpu_start = cpu_now();
    spin(1.5);
    note("lost_s", now() - start - (cpu_now() - cpu_start), 0);
}

int main(int argc, char **argv) {
    require(argc == 2, "a mode is given");
    gate("start", 0);
    if (strcmp(argv[1], "pages") == 0)
        touch_pages();
    else if (strcmp(argv[1], "file") == 0)
        checkpoint();
    else if (strcmp(argv[1], "wander") == 0)
        wander();
    else
        compute();
    gate("stop", 0);
    return 0;
}
