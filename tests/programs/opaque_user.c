// Makes 20 sends and 20 barriers through the MPI of opaque_mpi.c, and times the barriers.
#include "opaque_mpi.h"
#include "stage.h"

int main(int argc, char **argv) {
    double in_barrier = 0;
    MPI_Init(&argc, &argv);
    gate("start", 0);
    for (int i = 0; i < 20; i++) {
        require(MPI_Send(&i, 1, OPAQUE_INT, 0, 0, OPAQUE_WORLD) == 0, "the arguments arrive intact");
        double start = now();
        MPI_Barrier(OPAQUE_WORLD);
        in_barrier += now() - start;
    }
    MPI_Finalize();
    note("barrier_s", in_barrier, 0);
    return 0;
}
