#include "stage.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static FILE *append_to(const char *name, int rank) {
    char path[128];
    snprintf(path, sizeof path, "%s.%d", name, rank);
    FILE *file = fopen(path, "a");
    require(file != NULL, "the stage is writable");
    return file;
}

void reach(const char *point, int rank) {
    FILE *file = append_to(point, rank);
    fprintf(file, "%d\n", getpid());
    fclose(file);
}

int is_open(const char *name) {
    require(access("in-use", F_OK) == 0, "the test is still running");
    return access(name, F_OK) == 0;
}

void gate(const char *name, int rank) {
    reach(name, rank);
    while (!is_open(name))
        usleep(2000);
}

void note(const char *name, double value, int rank) {
    FILE *file = append_to("notes", rank);
    fprintf(file, "%s %.9f\n", name, value);
    fclose(file);
}

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

double now(void) { return seconds_on(CLOCK_MONOTONIC); }

double cpu_now(void) { return seconds_on(CLOCK_THREAD_CPUTIME_ID); }

void spin(double seconds) {
    double end = now() + seconds;
    while (now() < end)
        continue;
}

void require(int condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "expected that %s\n", what);
        _exit(70);
    }
}
