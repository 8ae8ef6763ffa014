// Two threads a rank pass 1,000 messages each from rank 0 to rank 1.
#define _GNU_SOURCE
#include <pthread.h>

#include "job.h"

static void *pass_messages(void *name) {
    const int tag = strcmp(name, "left") == 0;
    double value = 0;
    MPI_Status status;
    pthread_setname_np(pthread_self(), name);
    for (int i = 0; i < 1000; i++) {
        if (rank == 0)
            MPI_Send(&value, 1, MPI_DOUBLE, 1, tag, WORLD);
        else
            MPI_Recv(&value, 1, MPI_DOUBLE, 0, tag, WORLD, &status);
    }
    spin(0.05);
    return NULL;
}

int main(void) {
    int provided;
    pthread_t left, right;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    require(provided == MPI_THREAD_MULTIPLE, "MPI supports threads");
    MPI_Comm_rank(WORLD, &rank);
    gate("start", rank);
    pthread_create(&left, NULL, pass_messages, "left");
    pthread_create(&right, NULL, pass_messages, "right");
    pthread_join(left, NULL);
    pthread_join(right, NULL);
    // The rank that is first in MPI_Finalize waits there within the window.
    if (rank == 1)
        spin(0.3);
    return leave_world();
}
