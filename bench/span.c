// Preloaded into an unmodified program, notes each rank's time from MPI_Init to MPI_Finalize.
#include <mpi.h>

#include "stage.h"

static double start;

static int begin(int status) {
    start = PMPI_Wtime();
    return status;
}

int MPI_Init(int *count, char ***words) { return begin(PMPI_Init(count, words)); }

int MPI_Init_thread(int *count, char ***words, int wanted, int *provided) {
    return begin(PMPI_Init_thread(count, words, wanted, provided));
}

int MPI_Finalize(void) {
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    note("span_s", PMPI_Wtime() - start, rank);
    return PMPI_Finalize();
}
