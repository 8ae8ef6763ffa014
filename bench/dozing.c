// Sleeps most of the time until `stop` opens. In between it makes all that a tracer has to keep
// track of and let go again: requests, communicators and threads.
#include <pthread.h>
#include <unistd.h>

#include "job.h"

static void *nap(void *unused) {
    usleep(1000);
    return unused;
}

int main(void) {
    join_world();
    reach("start", rank);
    for (int round = 0, stop = 0; !stop; round++) {
        MPI_Comm comm = WORLD;
        if (round % 50 == 0) {
            pthread_t thread;
            pthread_create(&thread, NULL, nap, NULL);
            pthread_join(thread, NULL);
            MPI_Comm_dup(WORLD, &comm);
        }
        MPI_Request requests[2];
        MPI_Status statuses[2];
        int theirs, wants_stop = is_open("stop");
        MPI_Irecv(&theirs, 1, MPI_INT, 1 - rank, round % 1000, comm, &requests[0]);
        MPI_Isend(&round, 1, MPI_INT, 1 - rank, round % 1000, comm, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        require(theirs == round, "the ranks are in step");
        MPI_Allreduce(&wants_stop, &stop, 1, MPI_INT, MPI_MAX, comm);
        if (comm != WORLD)
            MPI_Comm_free(&comm);
        usleep(3000);
    }
    return leave_world();
}
