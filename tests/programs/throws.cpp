// An error handler throws through MPI_Send, ten times. A return probe on that call would abort the program.
#include <stdexcept>

#include "job.h"

static void throw_error(MPI_Comm *, int *, ...) { throw std::runtime_error("no such rank"); }

int main() {
    MPI_Errhandler handler;
    int caught = 0;
    join_world();
    MPI_Comm_create_errhandler(throw_error, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    gate("start", rank);
    for (int i = 0; i < 10; i++) {
        try {
            MPI_Send(&i, 1, MPI_INT, ranks, 0, WORLD);
        } catch (const std::runtime_error &) {
            caught++;
        }
        MPI_Barrier(WORLD);
    }
    printf("caught %d\n", caught);
    return leave_world();
}
