// busy MICROSECONDS: checked reductions, with so much work between them, from before the tracer comes until `stop` opens.
#include <stdlib.h>

#include "job.h"

int main(int argc, char **argv) {
    require(argc == 2, "the work is given");
    const double work = atof(argv[1]) * 1e-6;
    join_world();
    reach("start", rank);
    for (int round = 0, stop = 0; !stop; round++) {
        int mine[2] = {round, rank == 0 && round % 16 == 0 && is_open("stop")}, sums[2];
        spin(work);
        MPI_Allreduce(mine, sums, 2, MPI_INT, MPI_SUM, WORLD);
        require(sums[0] == round * ranks, "the sum is right");
        stop = sums[1];
    }
    return leave_world();
}
