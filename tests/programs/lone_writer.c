// lone_writer ill|cured SECONDS: all ranks compute, and rank 0 then writes everyone's results, at every step or seldom.
#include <stdlib.h>

#include "job.h"
#include "work.h"

__attribute__((noinline)) static void write_frame(FILE *file, long step) {
    for (int i = 0; i < 20000; i++)
        fprintf(file, "%ld %d %.9f\n", step, i, 0.37 * i); // @serial_io
}

int main(int count, char **words) {
    require(count == 3, "its state and the time are given");
    join_world();
    FILE *file = rank == 0 ? fopen("frames.txt", "w") : NULL;
    gate("start", rank);
    const double start = now();
    double writing_s = 0;
    long step = 0;
    for (int is_over = 0; !is_over; step++) {
        for (unsigned long i = 0, state = 1; i < 4000000; i++)
            STEP(state);
        const double before = now();
        if (file && (strcmp(words[1], "ill") == 0 || step % 100 == 99))
            write_frame(file, step);
        writing_s += now() - before;
        const int wish = now() > start + atof(words[2]);
        MPI_Allreduce(&wish, &is_over, 1, MPI_INT, MPI_MAX, WORLD);
    }
    note("steps", step, rank);
    note("time_s", now() - start, rank);
    note("writing_s", writing_s, rank);
    return leave_world();
}
