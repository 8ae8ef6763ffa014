// Makes its calls the moment that MPI_Init returns, and waits at no gate.
#include "job.h"

int main(void) {
    int value = 0;
    join_world();
    for (int i = 0; i < 20; i++)
        MOVE(4, 4, MPI_Allreduce, MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD);
    CALL(MPI_Barrier, WORLD);
    return leave_world();
}
