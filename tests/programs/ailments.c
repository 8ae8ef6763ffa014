// ailments NAME ill|cured: two ranks with one performance problem, or the same work without it.
#include <stdlib.h>

#include "job.h"
#include "work.h"

static int is_cured;

__attribute__((noipa)) static void solve(double seconds) { WORK_FOR(now, seconds); }

__attribute__((noipa)) static void tidy(double seconds) { WORK_FOR(now, seconds); }

// Rank 1 always has more to do.
static void imbalance(void) {
    for (int round = 0; round < 10; round++) {
        solve(is_cured ? 0.06 : rank == 1 ? 0.1 : 0.02);
        MPI_Barrier(WORLD);
    }
}

// The ranks have the same totals, but never in the same round.
static void alternation(void) {
    for (int round = 0; round < 10; round++) {
        solve(is_cured ? 0.06 : rank == round % 2 ? 0.1 : 0.02);
        MPI_Barrier(WORLD);
    }
}

// Each rank sends its result only after work that the other does not need.
static void late_send(void) {
    int token = 0;
    for (int round = 0; round < 10; round++) {
        if (rank != round % 2) {
            MPI_Recv(&token, 1, MPI_INT, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
            continue;
        }
        if (!is_cured)
            tidy(0.1);
        MPI_Send(&token, 1, MPI_INT, 1 - rank, 0, WORLD);
        if (is_cured)
            tidy(0.1);
    }
}

// The ranks swap their values one at a time.
static void crumbs(void) {
    enum { VALUES = 2000 };
    static double out[VALUES], in[VALUES];
    const int each = is_cured ? VALUES : 1;
    for (int round = 0; round < 1000; round++) {
        spin(0.0005);
        for (int at = 0; at < VALUES; at += each)
            MPI_Sendrecv(out + at, each, MPI_DOUBLE, 1 - rank, 0, in + at, each, MPI_DOUBLE, 1 - rank, 0, WORLD,
                         MPI_STATUS_IGNORE); // @crumb
    }
}

// The ranks look for a message that never comes after every few steps of their work.
static void nagging(void) {
    unsigned long state = 1;
    for (int round = 0, found; round < 25000000; round++) {
        for (int step = 0; step < 30; step++)
            STEP(state);
        if (!is_cured || round % 10000 == 0)
            MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &found, MPI_STATUS_IGNORE); // @poll
    }
}

// Balanced but for the time from 2 s to 4 s.
static void slow_phase(void) {
    for (int round = 0; round < 55; round++) {
        solve(rank == 1 && !is_cured && round >= 20 && round < 42 ? 0 : 0.1);
        MPI_Barrier(WORLD);
    }
}

// Rank 0 works alone after the last call.
static void lone_end(void) {
    solve(0.2);
    MPI_Barrier(WORLD);
    tidy(rank == 0 ? 0.6 : 0);
    MPI_Finalize();
    exit(0);
}

#define AILMENT(name) {#name, name}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } ailments[] = {AILMENT(imbalance), AILMENT(alternation), AILMENT(late_send),
                    AILMENT(crumbs),    AILMENT(nagging),     AILMENT(slow_phase),
                    AILMENT(lone_end)};
    require(argc == 3, "the ailment and its state are given");
    is_cured = strcmp(argv[2], "cured") == 0;
    join_world();
    const double start = now();
    for (size_t at = 0; at < sizeof ailments / sizeof *ailments; at++)
        if (strcmp(argv[1], ailments[at].name) == 0)
            ailments[at].run();
    note("elapsed_s", now() - start, rank);
    return leave_world();
}
