// Two ranks use datatypes and a communicator that they made before the tracer came.
#include "job.h"

// Enough to fill MPICH's first table of handles and go on into the indirect ones.
enum { MANY = 600 };

static char out[8192], in[8192];

static MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

static MPI_Datatype run_of(int bytes) {
    MPI_Datatype type;
    MPI_Type_contiguous(bytes, MPI_BYTE, &type);
    return committed(type);
}

static void pass(int count, MPI_Datatype type, int size) {
    MPI_Status status;
    if (rank == 0)
        MOVE(count * size, 0, MPI_Send, out, count, type, 1, 0, WORLD);
    else
        MOVE(0, count * size, MPI_Recv, in, count, type, 0, 0, WORLD, &status);
}

int main(void) {
    MPI_Datatype column, record, runs[MANY];
    MPI_Comm reversed, alone;
    join_world();
    MPI_Type_vector(10, 2, 7, MPI_DOUBLE, &column);
    MPI_Type_create_struct(2, (int[]){1, 3}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_CHAR, MPI_INT}, &record);
    column = committed(column);
    record = committed(record);
    for (int i = 0; i < MANY; i++)
        runs[i] = run_of(i + 1);
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Comm_split(WORLD, rank, 0, &alone);
    gate("start", rank);

    // The size counts, not the extent.
    pass(3, column, 160);
    pass(5, record, 13);
    pass(7, MPI_DOUBLE_INT, 12);
    for (int i = 0; i < MANY; i += 59)
        pass(2, runs[i], i + 1);
    MOVE(rank == 1 ? 160 : 0, rank == 0 ? 160 : 0, MPI_Bcast, in, 1, column, 0, reversed);
    MOVE(13, 13, MPI_Alltoall, out, 1, record, in, 1, record, alone);

    // Each of these gets the handle of the one before.
    for (int size = 1000; size < 1005; size++) {
        MPI_Datatype brief = run_of(size);
        pass(1, brief, size);
        MPI_Type_free(&brief);
    }
    return leave_world();
}
