// polling_share SHARE: polls for that share of the time, far too fast to probe, and computes for
// the rest.
#include <mpi.h>
#include <stdlib.h>

#include "stage.h"

// Unrelated to any timer's period.
static const double PERIOD_S = 0.01371;
// Reading the clock is time outside MPI, so it is rare.
enum { POLLS_A_READING = 256 };

int main(int argc, char **argv) {
    int rank, found;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    require(argc == 2, "the argument is the share");
    double share = atof(argv[1]);
    gate("start", rank);

    for (;;) {
        spin(PERIOD_S * (1 - share));
        for (double end = now() + PERIOD_S * share; now() < end;)
            for (int i = 0; i < POLLS_A_READING; i++)
                MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    }
}
