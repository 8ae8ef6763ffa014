// Two user-level threads are suspended inside MPI_Send at once, and resumed in the order in which they went in.
// Under return probes each would come back to the other's caller.
#include <ucontext.h>

#include "job.h"

static ucontext_t scheduler, coroutines[2];
static int current;

static void yield(MPI_Comm *comm, int *error, ...) {
    require(comm && error, "the handler has its arguments");
    swapcontext(&coroutines[current], &scheduler);
}

static void first(void) {
    MPI_Send(&current, 1, MPI_INT, ranks, 0, WORLD);
    printf("coroutine %d returned to first\n", current);
}

static void second(void) {
    MPI_Send(&current, 1, MPI_INT, ranks, 0, WORLD);
    printf("coroutine %d returned to second\n", current);
}

static void create(ucontext_t *context, void (*body)(void), char *stack, size_t size) {
    getcontext(context);
    context->uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
    context->uc_link = &scheduler;
    makecontext(context, body, 0);
}

int main(void) {
    static char stacks[2][1 << 18];
    MPI_Errhandler handler;
    join_world();
    MPI_Comm_create_errhandler(yield, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    gate("start", rank);
    for (int round = 0; round < 5; round++) {
        create(&coroutines[0], first, stacks[0], sizeof stacks[0]);
        create(&coroutines[1], second, stacks[1], sizeof stacks[1]);
        for (int turn = 0; turn < 4; turn++) {
            current = turn % 2;
            swapcontext(&scheduler, &coroutines[current]);
        }
        MPI_Barrier(WORLD);
        MPI_Barrier(WORLD);
    }
    return leave_world();
}
