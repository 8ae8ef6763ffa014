// Two ranks pass messages of many sizes through a communicator that reverses their order, poll, and reduce,
// all as fast as they can. They stop after so many rounds or, for 0, at the gate `stop`.
#include <stdlib.h>

#include "job.h"

int main(int count, char **words) {
    long rounds = count > 1 ? atol(words[1]) : 0;
    char out[64] = {0}, in[64];
    MPI_Comm reversed;
    MPI_Request request;
    MPI_Status status;
    join_world();
    gate("start", rank);
    CALL(MPI_Comm_split, WORLD, 0, -rank, &reversed);
    double bytes = 0, sends = 0, polls = 0, reductions = 0;
    for (int is_over = 0; !is_over;) {
        for (int size = 0; size < 50; size++, sends++) {
            MPI_Irecv(in, sizeof in, MPI_CHAR, rank, 0, reversed, &request); // @receive
            MPI_Send(out, size, MPI_CHAR, rank, 0, reversed);                // @send
            for (int is_there = 0; !is_there; polls++)
                MPI_Test(&request, &is_there, &status);
            bytes += size;
        }
        int wish = rounds ? sends >= rounds : (long)reductions % 64 == 0 && is_open("stop");
        MPI_Allreduce(&wish, &is_over, 1, MPI_INT, MPI_MAX, WORLD);
        reductions++;
    }
    const struct entry totals[] = {{"MPI_Irecv", sends, 0, bytes},
                                   {"MPI_Send", sends, bytes, 0},
                                   {"MPI_Test", polls, 0, 0},
                                   {"MPI_Allreduce", reductions, 4 * reductions, 4 * reductions}};
    memcpy(ledger + 1, totals, sizeof totals);
    return leave_world();
}
