// One rank makes a call between the gates `start` and `flood`, more than any buffer holds up to `calm`, and one after.
#include "job.h"

int main(void) {
    join_world();
    gate("start", rank);
    CALL(MPI_Barrier, WORLD);
    gate("flood", rank);
    for (int i = 0; i < 1000000; i++)
        CALL(MPI_Barrier, WORLD);
    gate("calm", rank);
    CALL(MPI_Barrier, WORLD);
    return leave_world();
}
