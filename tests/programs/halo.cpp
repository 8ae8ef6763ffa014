// A C++ shared library that makes its program's MPI calls.
#include "halo.hpp"

#include <mpi.h>

double grid::Halo::exchange(double edge) {
    double sum = 0;
    MPI_Allreduce(&edge, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); // @allreduce
    return sum + exchanges++;
}
