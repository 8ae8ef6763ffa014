// wasteful MODE ill|cured SECONDS: takes steps of one kind of wasteful work, or of its cure, and notes how many and how long.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stage.h"
#include "work.h"

#define APART __attribute__((noinline, noclone))
enum { RECORDS = 8192, FILES = 3000, FILE_BYTES = 64, NUMBERS = 2048, FRESH_BYTES = 64 << 20 };

static int is_ill, results;
static long step;
static unsigned long state = 1;

static void compute(long steps) {
    for (long i = 0; i < steps; i++)
        STEP(state);
}

APART static void write_records(void) {
    static double records[RECORDS];
    for (int i = 0; i < RECORDS; i++) {
        compute(40);
        records[i] = state;
        if (is_ill)
            require(write(results, &records[i], 8) == 8, "a write"); // @small_io
    }
    if (!is_ill)
        require(write(results, records, sizeof records) > 0, "a write");
}

APART static void checkpoint(void) {
    static char block[4096];
    compute(100000);
    require(pwrite(results, block, sizeof block, 0) > 0, "a write");
    if (is_ill)
        require(fsync(results) == 0, "a sync"); // @sync_io
}

static const char *name_of(int file) {
    static char name[32];
    sprintf(name, "inputs/part%d.txt", file);
    return name;
}

APART static void read_inputs(void) {
    static char names[FILES][32], contents[FILES][FILE_BYTES];
    for (int i = 0; i < FILES; i++) {
        int is_new = !names[i][0];
        if (is_new)
            strcpy(names[i], name_of(i));
        if (is_ill || is_new) {
            int file = open(names[i], O_RDONLY); // @metadata_io
            require(read(file, contents[i], FILE_BYTES) == FILE_BYTES, "a read");
            close(file);
        }
        compute(200);
    }
}

APART static void print_state(void) {
    static FILE *stream;
    stream = stream ? stream : fdopen(results, "w");
    compute(100000);
    for (int i = 0; i < 1000 && (is_ill || step % 100 == 0); i++)
        fprintf(stream, "%d %.12g\n", i, 1e-9 * state * i); // @output
}

APART static void make_nodes(void) {
    static char kept[2048];
    for (int i = 0; i < 10000; i++) {
        char *node = is_ill ? malloc(1100 + i % 900) : kept; // @allocation
        __asm__ volatile("" : : "r"(node) : "memory");
        compute(2);
        if (is_ill)
            free(node);
    }
}

APART static void fill_grid(void) {
    static char *grid;
    if (is_ill || !grid)
        grid = mmap(NULL, FRESH_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long i = 0; i < FRESH_BYTES; i += 512)
        ((volatile char *)grid)[i] = step; // @page_faults
    if (is_ill)
        munmap(grid, FRESH_BYTES);
}

static float before[NUMBERS], after[NUMBERS];

#define SMOOTH(x) (((0.1f * (x) + 0.2f) * (x) + 0.3f) * (x) + 0.4f)

APART __attribute__((optimize("no-tree-vectorize"))) static void smooth(void) {
    for (int i = 0; i < NUMBERS; i++) // @scalar_loop
        after[i] = SMOOTH(before[i]);
}

APART __attribute__((optimize("tree-vectorize"))) static void smooth_in_vectors(void) {
    for (int i = 0; i < NUMBERS; i++)
        after[i] = SMOOTH(before[i]);
}

static void smooth_often(void) {
    for (int i = 0; i < 200; i++) {
        is_ill ? smooth() : smooth_in_vectors();
        __asm__ volatile("" : : "r"(before), "r"(after) : "memory");
    }
}

static void make_inputs(void) {
    static char contents[FILE_BYTES];
    for (int i = 0, is_new = mkdir("inputs", 0700) == 0; i < FILES && is_new; i++) {
        int file = creat(name_of(i), 0600);
        require(write(file, contents, FILE_BYTES) == FILE_BYTES, "a write");
        close(file);
    }
}

int main(int count, char **words) {
    const struct {
        const char *name;
        void (*step)(void);
    } modes[] = {{"small_io", write_records}, {"sync_io", checkpoint},    {"metadata_io", read_inputs}, {"output", print_state},
                 {"allocation", make_nodes},  {"page_faults", fill_grid}, {"scalar_loop", smooth_often}};
    require(count == 4, "the mode, its state and the time are given");
    is_ill = strcmp(words[2], "ill") == 0;
    results = creat("results.bin", 0600);
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++) {
        if (strcmp(words[1], modes[i].name) != 0)
            continue;
        if (modes[i].step == read_inputs) {
            make_inputs();
            read_inputs();
        }
        gate("start", 0);
        const double start = now();
        for (; now() < start + atof(words[3]); step++)
            modes[i].step();
        note("steps", step, 0);
        note("time_s", now() - start, 0);
        return 0;
    }
    return 1;
}
