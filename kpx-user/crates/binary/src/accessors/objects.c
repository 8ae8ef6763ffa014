/* Makes MPI objects, prints what the library tells rank 1 of each, and keeps that rank inside
 * MPI until stdin closes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <link.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* More than MPICH keeps in its static arrays, and than it puts in one block. */
enum { COMMUNICATORS = 20, DATATYPES = 5000 };

static int rank;
static MPI_Win window;
static MPI_File file;

#define SHOW(kind, handle, a, b, c) \
    if (rank == 1) printf(kind " %" PRIdPTR " %d %d %d\n", (intptr_t)(handle), a, b, c)

static void show_datatype(MPI_Datatype type) {
    int size;
    MPI_Type_size(type, &size);
    SHOW("datatype", type, size, 0, 0);
}

static void show_communicator(MPI_Comm comm) {
    int own, size, inter, remote = 0;
    MPI_Comm_rank(comm, &own);
    MPI_Comm_size(comm, &size);
    MPI_Comm_test_inter(comm, &inter);
    if (inter) MPI_Comm_remote_size(comm, &remote);
    SHOW("communicator", comm, own, size, remote);
    if (inter) return;
    int world[3] = {-1, -1, -1};
    MPI_Allgather(&rank, 1, MPI_INT, world, 1, MPI_INT, comm);
    SHOW("members", comm, world[0], world[1], world[2]);
}

/* Its members are ranks 2, 1 and 0 of the world. */
static void show_window_and_file(void) {
    MPI_Comm reversed;
    MPI_Group world, pair;
    void *base;
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Win_allocate(8, 1, MPI_INFO_NULL, reversed, &base, &window);
    MPI_File_open(reversed, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 2, (int[]){0, 1}, &pair);
    SHOW("file", file, 2, 1, 0);
    SHOW("window", window, 2, 1, 0);
    SHOW("group", pair, 2, 1, 0);
}

static void show_topologies(void) {
    MPI_Comm comm;
    MPI_Cart_create(MPI_COMM_WORLD, 2, (int[]){3, 1}, (int[]){0, 1}, 0, &comm);
    SHOW("topology", comm, 4, 4, 0);
    MPI_Cart_create(MPI_COMM_WORLD, 2, (int[]){3, 1}, (int[]){1, 0}, 0, &comm);
    SHOW("topology", comm, 4, 4, 12);
    SHOW("neighbours", comm, 0, 0, 2);
    MPI_Graph_create(MPI_COMM_WORLD, 3, (int[]){1, 3, 4}, (int[]){1, 0, 2, 1}, 0, &comm);
    SHOW("topology", comm, 2, 2, 0);
    SHOW("neighbours", comm, 0, 0, 2);
    int others[] = {0, 2}, centre[] = {1}, weights[] = {1, 1};
    if (rank == 1)
        MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, others, weights, 2, others, weights,
                                       MPI_INFO_NULL, 0, &comm);
    else
        MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, centre, weights, rank == 0, centre, weights,
                                       MPI_INFO_NULL, 0, &comm);
    SHOW("topology", comm, 1, 2, 0);
    SHOW("neighbours", comm, 0, 0, 2);
    SHOW("flat", MPI_COMM_WORLD, 0, 0, 0);
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, atoi(argv[1]) ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    Dl_info info;
    struct link_map *library;
    dladdr1(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &info, (void **)&library, RTLD_DL_LINKMAP);
    if (rank == 1) printf("%d %" PRIuPTR " %s\n", getpid(), (uintptr_t)library->l_addr, library->l_name);

    SHOW("world", MPI_COMM_WORLD, provided == MPI_THREAD_MULTIPLE, 0, 0);

    MPI_Datatype builtin[] = {MPI_BYTE, MPI_INT, MPI_DOUBLE, MPI_2INT, MPI_DOUBLE_INT, MPI_SHORT_INT};
    for (int i = 0; i < 6; i++) show_datatype(builtin[i]);
    static MPI_Datatype derived[DATATYPES];
    for (int i = 0; i < DATATYPES; i++) {
        MPI_Type_vector(i + 1, 2, 3, MPI_INT, &derived[i]);
        if (i < 20 || i % 500 == 0) show_datatype(derived[i]);
    }

    show_communicator(MPI_COMM_WORLD);
    show_communicator(MPI_COMM_SELF);
    MPI_Comm comm, inter;
    for (int i = 0; i < COMMUNICATORS; i++) {
        MPI_Comm_split(MPI_COMM_WORLD, rank == i % 4, -rank, &comm);
        show_communicator(comm);
    }
    MPI_Comm_split(MPI_COMM_WORLD, rank == 1, rank, &comm);
    MPI_Intercomm_create(comm, 0, MPI_COMM_WORLD, rank != 1, 0, &inter);
    show_communicator(inter);
    show_window_and_file();
    show_topologies();

    if (rank == 1) puts("ready");
    fflush(stdout);
    if (rank == 0) getchar();
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < DATATYPES; i++) MPI_Type_free(&derived[i]);
    MPI_File_close(&file);
    MPI_Win_free(&window);
    MPI_Finalize();
}
