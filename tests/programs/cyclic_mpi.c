// Passes for Open MPI, but its communicator is its own parent and group, and whatever asks about it never returns.
#include "stage.h"

struct object {
    struct object *volatile parent, *volatile group;
    int rank, size;
} ompi_mpi_comm_world = {&ompi_mpi_comm_world, &ompi_mpi_comm_world, 0, 1},
  tangled = {&tangled, &ompi_mpi_comm_world, -7, 0x7fffffff};

int PMPI_Comm_rank(struct object *comm, int *rank) { return *rank = comm->rank, 0; }
int PMPI_Comm_size(struct object *comm, int *size) { return *size = comm->parent->size, 0; }

#define ENDLESS(name)                                                                                          \
    int name(struct object *object, struct object **out) {                                                     \
        while (object->parent)                                                                                 \
            *out = object = object->parent->group;                                                             \
        return 0;                                                                                              \
    }
ENDLESS(PMPI_Type_size)
ENDLESS(PMPI_Comm_group)
ENDLESS(PMPI_Comm_remote_group)
ENDLESS(PMPI_Comm_test_inter)
ENDLESS(PMPI_Cartdim_get)
ENDLESS(PMPI_Group_translate_ranks)

#define CALL __attribute__((noipa)) int
CALL ompi_mpi_init(void) { return spin(0.001), 0; }
CALL PMPI_Init(void) { return ompi_mpi_init() + 1; }

CALL PMPI_Send(void *buffer, int count, struct object *type, int peer, int tag, struct object *comm) {
    spin(0.001);
    return !buffer + !count + !type + peer + tag + !comm;
}

CALL PMPI_Barrier(struct object *comm) {
    gate("stop", 0);
    return !comm;
}

int main(void) {
    PMPI_Init();
    gate("start", 0);
    for (int i = 0; i < 20; i++)
        PMPI_Send(&i, 1, &tangled, 0, 0, i % 2 ? &tangled : &ompi_mpi_comm_world);
    return PMPI_Barrier(&tangled);
}
