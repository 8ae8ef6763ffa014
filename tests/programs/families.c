// families ROUNDS [STYLE]: in each style in turn, rank 0 works in `dawdle`, and rank 1 waits for it.
// BYTES go from rank 0 to rank 1 in every style but `on_file` and `persistent`.
#include <stdlib.h>

#include "entries.h"
#include "work.h"

enum { BYTES = 1000, PARTITIONS = 4 };

static char exposed[BYTES], outgoing[2 * BYTES], incoming[2 * BYTES];
static MPI_Win window;
static MPI_File file;
static MPI_Group other;
static MPI_Comm line, graph;

__attribute__((noipa)) static void dawdle(void) {
    unsigned long state = 1;
    for (long step = 0; step < (rank == 0 ? 6000000 : 0); step++)
        STEP(state);
}

static void put(void) {
    if (rank == 0)
        MPI_Put(outgoing, BYTES, MPI_BYTE, 1, 0, BYTES, MPI_BYTE, window);
}

__attribute__((noipa)) static void by_fence(void) {
    MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    put();
    dawdle();
    LOGGED(MPI_Win_fence(MPI_MODE_NOSUCCEED, window));
}

__attribute__((noipa)) static void by_post(void) {
    dawdle();
    if (rank == 0) {
        LOGGED(MPI_Win_post(other, 0, window));
        MPI_Win_wait(window);
    } else {
        LOGGED(MPI_Win_start(other, 0, window);
               MPI_Get(incoming, BYTES, MPI_BYTE, 0, 0, BYTES, MPI_BYTE, window); MPI_Win_complete(window));
    }
}

__attribute__((noipa)) static void by_complete(void) {
    rank == 0 ? MPI_Win_start(other, 0, window) : MPI_Win_post(other, 0, window);
    put();
    dawdle();
    LOGGED(rank == 0 ? MPI_Win_complete(window) : MPI_Win_wait(window));
}

__attribute__((noipa)) static void by_unlock(void) {
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        put();
        MPI_Win_flush(1, window);
    }
    MPI_Barrier(WORLD);
    dawdle();
    LOGGED(rank == 0 ? 0 : MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window); MPI_Win_unlock(1, window));
}

// It waits only in a library that needs the target's help.
__attribute__((noipa)) static void by_target(void) {
    if (rank == 0) {
        dawdle();
        LOGGED(MPI_Barrier(WORLD));
        return;
    }
    spin(0.0005);
    LOGGED(MPI_Win_lock_all(0, window); MPI_Get(incoming, BYTES, MPI_BYTE, 0, 0, BYTES, MPI_BYTE, window);
           MPI_Win_unlock_all(window));
    MPI_Barrier(WORLD);
}

__attribute__((noipa)) static void on_file(void) {
    dawdle();
    LOGGED(MPI_File_write_at_all(file, rank * BYTES, outgoing, BYTES, MPI_BYTE, MPI_STATUS_IGNORE));
}

__attribute__((noipa)) static void on_grid(void) {
    int sent[] = {0, BYTES}, received[] = {BYTES, 0}, offsets[] = {0, 0};
    dawdle();
    LOGGED(MPI_Neighbor_alltoallv(outgoing, sent, offsets, MPI_BYTE, incoming, received, offsets, MPI_BYTE, line));
}

__attribute__((noipa)) static void on_graph(void) {
    MPI_Request request;
    dawdle();
    LOGGED(MPI_Ineighbor_allgather(outgoing, BYTES, MPI_BYTE, incoming, BYTES, MPI_BYTE, graph, &request);
           MPI_Wait(&request, MPI_STATUS_IGNORE));
}

#if MPI_VERSION >= 4
static MPI_Request reduction, exchange, parts;

__attribute__((noipa)) static void persistent(void) {
    dawdle();
    LOGGED(MPI_Start(&reduction); MPI_Wait(&reduction, MPI_STATUS_IGNORE));
}

__attribute__((noipa)) static void persistent_on_graph(void) {
    dawdle();
    LOGGED(MPI_Start(&exchange); MPI_Wait(&exchange, MPI_STATUS_IGNORE));
}

__attribute__((noipa)) static void partitioned(void) {
    MPI_Start(&parts);
    if (rank == 0)
        MPI_Pready_range(0, PARTITIONS - 2, parts);
    dawdle();
    LOGGED(rank == 0 ? MPI_Pready(PARTITIONS - 1, parts) : 0; MPI_Wait(&parts, MPI_STATUS_IGNORE));
}

static void prepare(void) {
    MPI_Allreduce_init(outgoing, incoming, BYTES, MPI_BYTE, MPI_BOR, WORLD, MPI_INFO_NULL, &reduction);
    MPI_Neighbor_alltoall_init(outgoing, BYTES, MPI_BYTE, incoming, BYTES, MPI_BYTE, graph, MPI_INFO_NULL, &exchange);
    if (rank == 0)
        MPI_Psend_init(outgoing, PARTITIONS, BYTES / PARTITIONS, MPI_BYTE, 1, 0, WORLD, MPI_INFO_NULL, &parts);
    else
        MPI_Precv_init(incoming, PARTITIONS, BYTES / PARTITIONS, MPI_BYTE, 0, 0, WORLD, MPI_INFO_NULL, &parts);
}
#endif

#define STYLE(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} styles[] = {
    STYLE(by_fence),   STYLE(by_post), STYLE(by_complete), STYLE(by_unlock),
    STYLE(by_target),  STYLE(on_file), STYLE(on_grid),     STYLE(on_graph),
#if MPI_VERSION >= 4
    STYLE(persistent), STYLE(persistent_on_graph), STYLE(partitioned),
#endif
};

int main(int argc, char **argv) {
    MPI_Group world;
    // The compiler would take the constant for an array of no elements.
    int *volatile no_weights = MPI_UNWEIGHTED;
    join_world();
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, (int[]){1 - rank}, &other);
    MPI_Win_create(exposed, BYTES, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_File_open(WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    MPI_Cart_create(WORLD, 1, (int[]){2}, (int[]){0}, 0, &line);
    MPI_Dist_graph_create_adjacent(WORLD, rank, (int[]){0}, no_weights, 1 - rank, (int[]){1}, no_weights,
                                   MPI_INFO_NULL, 0, &graph);
    gate("start", rank);
#if MPI_VERSION >= 4
    prepare();
#endif
    for (int round = 0; round < atoi(argv[1]); round++) {
        for (size_t place = 0; place < sizeof styles / sizeof *styles; place++) {
            if (argc > 2 && strcmp(argv[2], styles[place].name) != 0)
                continue;
            MPI_Barrier(WORLD);
            styles[place].run();
        }
    }
    MPI_Barrier(WORLD);
    gate("end", rank);
    MPI_File_close(&file);
    MPI_Win_free(&window);
    return leave_world();
}
