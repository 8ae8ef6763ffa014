// Preloaded into an unmodified program, notes each rank's time from MPI_Init to MPI_Finalize.
// Fortran's bindings call the profiling names, so it takes those too.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>

#include "stage.h"

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static double start;

static int begin(int status) {
    start = PMPI_Wtime();
    return status;
}

int PMPI_Init(int *count, char ***words) { return begin(REAL(PMPI_Init)(count, words)); }

int PMPI_Init_thread(int *count, char ***words, int wanted, int *provided) {
    return begin(REAL(PMPI_Init_thread)(count, words, wanted, provided));
}

int PMPI_Finalize(void) {
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    note("span_s", PMPI_Wtime() - start, rank);
    return REAL(PMPI_Finalize)();
}

int MPI_Init(int *count, char ***words) __attribute__((alias("PMPI_Init")));
int MPI_Init_thread(int *count, char ***words, int wanted, int *provided) __attribute__((alias("PMPI_Init_thread")));
int MPI_Finalize(void) __attribute__((alias("PMPI_Finalize")));
