// late_styles ROUNDS: rank 1 waits for rank 0 in one style after another, each on a line of its own.
#include <stdlib.h>

#include "entries.h"

enum { STYLES = 8 };

// Its ranks are the reverse of the world's.
static MPI_Comm reversed;
static int value;

static void be_late(int style) {
    MPI_Request request;
    MPI_Status status;
    if (style == 5)
        MPI_Send(&value, 1, MPI_INT, 0, style, reversed);
    else if (style == 6)
        MPI_Recv(&value, 1, MPI_INT, 1, style, WORLD, &status);
    else if (style == 7) {
        MPI_Ibarrier(reversed, &request);
        MPI_Wait(&request, &status);
    } else
        MPI_Send(&value, 1, MPI_INT, 1, style, WORLD);
}

static void await(int style) {
    MPI_Request request, unwanted;
    MPI_Status status;
    int other;
    switch (style) {
    case 0:
        MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
        MPI_Waitall(1, &request, &status); // @wildcard
        break;
    case 1:
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, style, WORLD, MPI_STATUS_IGNORE); // @blind
        break;
    case 2:
        MPI_Recv_init(&value, 1, MPI_INT, 0, style, WORLD, &request);
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE); // @persistent
        MPI_Request_free(&request);
        break;
    case 3:
        MPI_Probe(MPI_ANY_SOURCE, style, WORLD, &status); // @probe
        MPI_Recv(&value, 1, MPI_INT, status.MPI_SOURCE, style, WORLD, MPI_STATUS_IGNORE);
        break;
    case 4:
        MPI_Irecv(&other, 1, MPI_INT, 0, 99, WORLD, &unwanted);
        MPI_Cancel(&unwanted);
        MPI_Wait(&unwanted, &status);
        MPI_Recv(&value, 1, MPI_INT, 0, style, WORLD, &status); // @cancel
        break;
    case 5:
        MPI_Recv(&value, 1, MPI_INT, 1, style, reversed, MPI_STATUS_IGNORE); // @reversed
        break;
    case 6:
        MPI_Issend(&value, 1, MPI_INT, 0, style, WORLD, &request);
        MPI_Waitany(1, &request, &other, &status); // @synchronous
        break;
    default:
        MPI_Ibarrier(reversed, &request);
        MPI_Waitsome(1, &request, &other, &value, &status); // @barrier
    }
}

int main(int argc, char **argv) {
    require(argc == 2, "the rounds are given");
    join_world();
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    gate("start", rank);
    for (int round = 0; round < STYLES * atoi(argv[1]) && !is_open("never"); round++) {
        if (rank == 0)
            spin(0.01);
        LOGGED(rank == 0 ? be_late(round % STYLES) : await(round % STYLES));
        if (round == 2)
            reach("running", rank);
    }
    return leave_world();
}
