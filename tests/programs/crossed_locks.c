// Two threads each hold one mutex and want the other, while a third computes.
#include <pthread.h>

#include "stage.h"

pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER, second = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold;

static void *backwards(void *nothing) {
    pthread_mutex_lock(&second);
    pthread_barrier_wait(&both_hold);
    pthread_mutex_lock(&first); // @backwards
    return nothing;
}

static void *compute(void *nothing) {
    while (!is_open("stop"))
        spin(0.01);
    return nothing;
}

int main(void) {
    pthread_t threads[2];
    pthread_barrier_init(&both_hold, NULL, 2);
    pthread_mutex_lock(&first);
    pthread_create(&threads[0], NULL, backwards, NULL);
    pthread_create(&threads[1], NULL, compute, NULL);
    pthread_barrier_wait(&both_hold);
    pthread_mutex_lock(&second); // @forwards
    return 1;
}
