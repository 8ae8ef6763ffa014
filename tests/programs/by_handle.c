// Opens an MPI library of MPICH's ABI for itself alone, and calls it through `dlsym`, as Julia does.
#include <dlfcn.h>
#include <stddef.h>

enum { COMM_WORLD = 0x44000000 };

int main(int count, char **words) {
    void *mpi = dlopen(words[count - 1], RTLD_LAZY | RTLD_LOCAL);
    int (*init)(void *, void *), (*barrier)(int), (*finalize)(void);
    *(void **)&init = dlsym(mpi, "MPI_Init");
    *(void **)&barrier = dlsym(mpi, "MPI_Barrier");
    *(void **)&finalize = dlsym(mpi, "MPI_Finalize");
    init(NULL, NULL);
    for (int i = 0; i < 12; i++)
        barrier(COMM_WORLD); // @barrier
    return finalize();
}
