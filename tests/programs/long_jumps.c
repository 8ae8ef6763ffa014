// An error handler leaves MPI_Send by longjmp, ten times, so those calls never return.
#include <setjmp.h>

#include "job.h"

static jmp_buf recovery;
static int jumps;

static void jump_back(MPI_Comm *comm, int *error, ...) { longjmp(recovery, comm && error); }

int main(void) {
    MPI_Errhandler handler;
    join_world();
    MPI_Comm_create_errhandler(jump_back, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    gate("start", rank);
    while (jumps < 10) {
        if (setjmp(recovery) == 0)
            require(MPI_Send(&jumps, 1, MPI_INT, ranks, 0, WORLD) < 0, "the send does not return");
        jumps++;
        MPI_Barrier(WORLD);
    }
    printf("jumped %d\n", jumps);
    return leave_world();
}
