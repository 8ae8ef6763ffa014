// A token passes from each rank to the next. Only the first rank is slow, in `invent`.
#include "job.h"
#include "work.h"

__attribute__((noipa)) static void invent(void) { WORK_FOR(now, 0.1); }

int main(void) {
    int token = 0;
    join_world();
    gate("start", rank);
    for (int round = 0; round < 12; round++) {
        if (rank == 0)
            invent();
        else
            MPI_Recv(&token, 1, MPI_INT, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
        if (rank + 1 < ranks)
            MPI_Send(&token, 1, MPI_INT, rank + 1, 0, WORLD);
    }
    return leave_world();
}
