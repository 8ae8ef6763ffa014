// One rank forks, execs, starts many threads, calls MPI from a signal handler, and closes descriptors that are
// not its own, with barriers in between.
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "job.h"

enum { THREADS = 1200, SENDS = 300000 };

static void *probe(void *unused) {
    int found;
    MPI_Iprobe(MPI_PROC_NULL, 0, WORLD, &found, MPI_STATUS_IGNORE);
    return unused;
}

static void on_alarm(int signal) {
    MPI_Recv(&signal, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, MPI_STATUS_IGNORE);
}

static void send_many(void) {
    for (int i = 0; i < SENDS; i++)
        MPI_Send(&i, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
}

int main(void) {
    int provided, status;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    gate("start", 0);
    if (fork() == 0) {
        send_many();
        execlp("true", "true", NULL);
    }
    require(wait(&status) > 0 && status == 0, "the child ends well");

    for (int i = 0; i < THREADS; i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, probe, NULL);
        pthread_join(thread, NULL);
    }

    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
    send_many();
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);

    int own = open("own", O_CREAT | O_RDWR, 0600);
    for (int fd = 200; fd < 210; fd++)
        dup2(own, fd);
    send_many();
    require(lseek(own, 0, SEEK_END) == 0, "nobody has written to the program's file");
    MPI_Finalize();
    return 0;
}
