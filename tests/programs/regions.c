// regions MODE SECONDS: two OpenMP threads repeat a parallel region, and time their own work.
// With -DHYBRID each round ends in an MPI barrier, and rank 1 works half as long as rank 0.
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "stage.h"
#include "work.h"

#ifdef HYBRID
#include <mpi.h>
#endif

static double worked[2], waited[2], serial_s, unit = 0.047;

__attribute__((noinline)) static void relax(double seconds) {
    double start = now();
    WORK_FOR(omp_get_wtime, seconds);
    worked[omp_get_thread_num()] += now() - start;
}

__attribute__((noinline)) static void prepare(double seconds) {
    double start = now();
    WORK_FOR(now, seconds);
    serial_s += now() - start;
}

static void unequal(int round) {
#pragma omp parallel // @unequal
    relax(unit * (omp_get_thread_num() == round % 2 ? 2 : 1));
}

static void imbalanced(int round) { unequal(round * 0); }

static void at_barrier(int round) {
#pragma omp parallel // @barrier
    {
        relax(unit * (1 + omp_get_thread_num()));
#pragma omp barrier
        relax(unit / 100 + round * 0);
    }
}

static void balanced(int round) {
#pragma omp parallel
    relax(unit + round * 0);
}

// Its rounds are long, as a timer that ticks only twice in each can keep missing the serial part.
static void partly_serial(int round) {
    prepare(unit * 5 * 0.43);
    for (int region = 0; region < 5; region++)
        balanced(round);
}

static void tasks(int round) {
#pragma omp parallel
#pragma omp single
    for (int task = 0; task < 16; task++) {
#pragma omp task
        relax(unit / 4 + round * 0);
    }
}

static void critical(int round) {
#pragma omp parallel // @critical
    {
        double start = now();
#pragma omp critical
        {
            waited[omp_get_thread_num()] += now() - start;
            relax(unit + round * 0);
        }
    }
}

static void tiny(int round) {
#pragma omp parallel // @tiny
    spin(4e-6 * (1 + omp_get_thread_num()) + round * 0);
}

static const struct {
    const char *name;
    void (*run)(int round);
} modes[] = {{"imbalanced", imbalanced}, {"alternating", unequal}, {"barrier", at_barrier}, {"balanced", balanced},
             {"serial", partly_serial},  {"tasks", tasks},         {"critical", critical},  {"tiny", tiny}};

int main(int argc, char **argv) {
    int rank = 0, rounds = 0, going = 1;
    size_t mode = 0;
    require(argc == 3, "a mode and a time are given");
    while (strcmp(modes[mode].name, argv[1]) != 0)
        require(++mode < sizeof modes / sizeof *modes, "the mode is known");
    omp_set_num_threads(2);
#ifdef HYBRID
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    unit /= 1 + rank;
#endif
    gate("start", rank);
    const double start = now();
    for (; going; rounds++) {
        modes[mode].run(rounds);
        going = now() < start + atof(argv[2]);
#ifdef HYBRID
        MPI_Allreduce(MPI_IN_PLACE, &going, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
#endif
    }
    note("elapsed_s", now() - start, rank);
#ifdef HYBRID
    MPI_Finalize();
#endif
    note("rounds", rounds, rank);
    note("worked_0", worked[0], rank);
    note("worked_1", worked[1], rank);
    note("waited_s", waited[0] + waited[1], rank);
    note("serial_s", serial_s, rank);
    return 0;
}
