// Heat spreads through a plate that is cut into one strip a rank. The strips are equally large, but
// the last one burns, and its chemistry takes time, for which the other ranks wait.
//
// Prints one line once it is under way, and ends after a minute. `heat cured` shares the burning rows.
#include <math.h>
#include <mpi.h>
#include <stdio.h>

enum { ROWS = 1024, COLUMNS = 2048, BURNING_ROWS = 256, SECONDS = 60 };

// The first and the last row are copies of the neighbours' edges.
static double heat[ROWS + 2][COLUMNS], next[ROWS + 2][COLUMNS];

__attribute__((noinline)) static void exchange_edges(int rank, int ranks) {
    int above = (rank + ranks - 1) % ranks, below = (rank + 1) % ranks;
    MPI_Sendrecv(heat[1], COLUMNS, MPI_DOUBLE, above, 0, heat[ROWS + 1], COLUMNS, MPI_DOUBLE, below, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(heat[ROWS], COLUMNS, MPI_DOUBLE, below, 1, heat[0], COLUMNS, MPI_DOUBLE, above, 1,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

__attribute__((noinline)) static void diffuse(void) {
    for (int y = 1; y <= ROWS; y++)
        for (int x = 1; x < COLUMNS - 1; x++)
            next[y][x] = (heat[y - 1][x] + heat[y + 1][x] + heat[y][x - 1] + heat[y][x + 1]) / 4;
    for (int y = 1; y <= ROWS; y++)
        for (int x = 1; x < COLUMNS - 1; x++)
            heat[y][x] = (heat[y][x] + next[y][x]) / 2;
}

__attribute__((noinline)) static void burn(int rows) {
    for (int y = 1; y <= rows; y++)
        for (int x = 1; x < COLUMNS - 1; x++) {
            double t = heat[y][x];
            heat[y][x] += 1 / (1 + t * t / (300 + t / (2 + sqrt(t / (1 + sqrt(t))))));
        }
}

int main(int argc, char **argv) {
    int rank, ranks, is_cured = argc > 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int y = 0; y < ROWS + 2; y++)
        for (int x = 0; x < COLUMNS; x++)
            heat[y][x] = 300;

    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        printf("heat is running on %d ranks\n", ranks);
        fflush(stdout);
    }
    double deadline = MPI_Wtime() + SECONDS;
    for (int done = 0; !done;) {
        exchange_edges(rank, ranks);
        diffuse();
        if (is_cured || rank == ranks - 1)
            burn(is_cured ? BURNING_ROWS / ranks : BURNING_ROWS);
        done = MPI_Wtime() > deadline;
        MPI_Allreduce(MPI_IN_PLACE, &done, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    }
    MPI_Finalize();
}
