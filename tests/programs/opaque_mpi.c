// An MPI library of no known family, for one rank. Its handles point nowhere, and it has no accessors to learn from.
#include "opaque_mpi.h"

#include "stage.h"

#define ALSO_AS(name) extern __typeof__(P##name) name __attribute__((weak, alias("P" #name)))

int PMPI_Init(int *argc, char ***argv) { return (argc == 0) != (argv == 0); }
ALSO_AS(MPI_Init);

int PMPI_Finalize(void) {
    spin(0.001);
    return 0;
}
ALSO_AS(MPI_Finalize);

int PMPI_Barrier(handle comm) {
    spin(0.01);
    return comm != OPAQUE_WORLD;
}
ALSO_AS(MPI_Barrier);

int PMPI_Send(const void *buffer, int count, handle type, int peer, int tag, handle comm) {
    spin(0.001);
    return !buffer || count < 0 || type != OPAQUE_INT || peer != 0 || tag < 0 || comm != OPAQUE_WORLD;
}
ALSO_AS(MPI_Send);
