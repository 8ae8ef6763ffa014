// A plugin that brings a throwing error handler into a process that was safe when the tracer came.
#include <mpi.h>

#include <stdexcept>

static void throw_error(MPI_Comm *, int *, ...) { throw std::runtime_error("no such rank"); }

extern "C" int provoke_error(void) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(throw_error, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    try {
        return MPI_Send(nullptr, 0, MPI_INT, 1 << 20, 0, MPI_COMM_WORLD) < 0;
    } catch (const std::runtime_error &) {
        return 1;
    }
}
