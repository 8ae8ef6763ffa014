// Preloaded into an unmodified program, this holds it at the gate `start` after MPI_Init, shows its
// progress as the meter's reading, which counts its sends, and at MPI_Finalize notes `elapsed_s`
// and holds it at the gate `end`.
//
// It passes calls to the next definition, not to PMPI, so that a preloaded profiler sees them too.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>

#include "meter.h"

#define NEXT(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static int rank;
static double started;
static __typeof__(MPI_Send) *next_send;
// A profiler may send while it starts.
static struct meter before_init, *meter = &before_init;

int MPI_Init(int *argc, char ***argv) {
    next_send = NEXT(MPI_Send);
    int result = NEXT(MPI_Init)(argc, argv);
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    meter = open_meter(rank);
    gate("start", rank);
    started = now();
    return result;
}

int MPI_Send(const void *data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm) {
    meter->reading++;
    return next_send(data, count, type, peer, tag, comm);
}

int MPI_Finalize(void) {
    note("elapsed_s", now() - started, rank);
    gate("end", rank);
    return NEXT(MPI_Finalize)();
}
