// Two ranks write and read a file. MPI-IO is built on MPI's own collectives, which are not the user's.
#include "job.h"

static int buffer[256];
static MPI_File file;
static MPI_Status status;

static void write_file(MPI_Offset mine) {
    MPI_Request request;
    for (int i = 0; i < 10; i++)
        MOVE(1024, 0, MPI_File_write_all, file, buffer, 256, MPI_INT, &status);
    MOVE(12, 0, MPI_File_write, file, buffer, 3, MPI_INT, &status);
    MOVE(20, 0, MPI_File_write_at, file, mine, buffer, 5, MPI_INT, &status);
    MOVE(28, 0, MPI_File_write_at_all, file, mine, buffer, 7, MPI_INT, &status);
    MOVE(44, 0, MPI_File_write_shared, file, buffer, 11, MPI_INT, &status);
    MOVE(52, 0, MPI_File_write_ordered, file, buffer, 13, MPI_INT, &status);
    MOVE(68, 0, MPI_File_iwrite_at, file, mine, buffer, 17, MPI_INT, &request);
    CALL(MPI_Wait, &request, &status);
}

static void read_file(MPI_Offset mine) {
    MPI_Request request;
    MOVE(0, 76, MPI_File_read_all, file, buffer, 19, MPI_INT, &status);
    MOVE(0, 92, MPI_File_read, file, buffer, 23, MPI_INT, &status);
    MOVE(0, 116, MPI_File_read_at, file, mine, buffer, 29, MPI_INT, &status);
    MOVE(0, 124, MPI_File_read_at_all, file, mine, buffer, 31, MPI_INT, &status);
    MOVE(0, 148, MPI_File_iread_at, file, mine, buffer, 37, MPI_INT, &request);
    CALL(MPI_Wait, &request, &status);
}

int main(void) {
    join_world();
    gate("start", rank);
    CALL(MPI_File_open, WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    write_file(rank * 512);
    CALL(MPI_File_sync, file);
    CALL(MPI_File_set_view, file, 0, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL);
    read_file(rank * 512);
    CALL(MPI_File_close, &file);
    return leave_world();
}
