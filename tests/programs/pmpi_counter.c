// An oracle that shares nothing with kpx. Preloaded into a job, it counts and times MPI calls through the
// profiling interface, and at MPI_Finalize writes `counter.RANK` in the current folder:
//
//   MPI_Send.count 4100
//   MPI_Send.time_s 0.031
//   elapsed_s 2.5
//
// It wraps what LAMMPS calls, and expects one thread to make the calls.
#include <mpi.h>
#include <stdio.h>

#include "stage.h"

#define SEND_PARAMETERS const void *out, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm
#define SEND_ARGUMENTS out, count, type, peer, tag, comm
#define RECV_PARAMETERS void *in, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm
#define RECV_ARGUMENTS in, count, type, peer, tag, comm
#define REDUCE_PARAMETERS const void *out, void *in, int count, MPI_Datatype type, MPI_Op op
#define REDUCE_ARGUMENTS out, in, count, type, op
#define OUT_PARAMETERS const void *out, int out_count, MPI_Datatype out_type
#define OUT_ARGUMENTS out, out_count, out_type
#define IN_PARAMETERS void *in, int in_count, MPI_Datatype in_type
#define IN_ARGUMENTS in, in_count, in_type
#define OUTV_PARAMETERS const void *out, const int out_counts[], const int out_offsets[], MPI_Datatype out_type
#define OUTV_ARGUMENTS out, out_counts, out_offsets, out_type
#define INV_PARAMETERS void *in, const int in_counts[], const int in_offsets[], MPI_Datatype in_type
#define INV_ARGUMENTS in, in_counts, in_offsets, in_type

#define CALLS(X)                                                                                                 \
    X(Send, (SEND_PARAMETERS), (SEND_ARGUMENTS))                                                                 \
    X(Rsend, (SEND_PARAMETERS), (SEND_ARGUMENTS))                                                                \
    X(Isend, (SEND_PARAMETERS, MPI_Request *request), (SEND_ARGUMENTS, request))                                 \
    X(Recv, (RECV_PARAMETERS, MPI_Status *status), (RECV_ARGUMENTS, status))                                     \
    X(Irecv, (RECV_PARAMETERS, MPI_Request *request), (RECV_ARGUMENTS, request))                                 \
    X(Sendrecv,                                                                                                  \
      (OUT_PARAMETERS, int to, int out_tag, IN_PARAMETERS, int from, int in_tag, MPI_Comm comm,                  \
       MPI_Status *status),                                                                                      \
      (OUT_ARGUMENTS, to, out_tag, IN_ARGUMENTS, from, in_tag, comm, status))                                    \
    X(Wait, (MPI_Request *request, MPI_Status *status), (request, status))                                       \
    X(Waitall, (int count, MPI_Request requests[], MPI_Status *statuses), (count, requests, statuses))           \
    X(Waitany, (int count, MPI_Request requests[], int *index, MPI_Status *status),                              \
      (count, requests, index, status))                                                                          \
    X(Barrier, (MPI_Comm comm), (comm))                                                                          \
    X(Bcast, (IN_PARAMETERS, int root, MPI_Comm comm), (IN_ARGUMENTS, root, comm))                               \
    X(Reduce, (REDUCE_PARAMETERS, int root, MPI_Comm comm), (REDUCE_ARGUMENTS, root, comm))                      \
    X(Allreduce, (REDUCE_PARAMETERS, MPI_Comm comm), (REDUCE_ARGUMENTS, comm))                                   \
    X(Scan, (REDUCE_PARAMETERS, MPI_Comm comm), (REDUCE_ARGUMENTS, comm))                                        \
    X(Reduce_scatter, (const void *out, void *in, const int counts[], MPI_Datatype type, MPI_Op op, MPI_Comm comm), \
      (out, in, counts, type, op, comm))                                                                         \
    X(Gather, (OUT_PARAMETERS, IN_PARAMETERS, int root, MPI_Comm comm), (OUT_ARGUMENTS, IN_ARGUMENTS, root, comm)) \
    X(Gatherv, (OUT_PARAMETERS, INV_PARAMETERS, int root, MPI_Comm comm),                                        \
      (OUT_ARGUMENTS, INV_ARGUMENTS, root, comm))                                                                \
    X(Scatter, (OUT_PARAMETERS, IN_PARAMETERS, int root, MPI_Comm comm),                                         \
      (OUT_ARGUMENTS, IN_ARGUMENTS, root, comm))                                                                 \
    X(Scatterv, (OUTV_PARAMETERS, IN_PARAMETERS, int root, MPI_Comm comm),                                       \
      (OUTV_ARGUMENTS, IN_ARGUMENTS, root, comm))                                                                \
    X(Allgather, (OUT_PARAMETERS, IN_PARAMETERS, MPI_Comm comm), (OUT_ARGUMENTS, IN_ARGUMENTS, comm))            \
    X(Allgatherv, (OUT_PARAMETERS, INV_PARAMETERS, MPI_Comm comm), (OUT_ARGUMENTS, INV_ARGUMENTS, comm))         \
    X(Alltoall, (OUT_PARAMETERS, IN_PARAMETERS, MPI_Comm comm), (OUT_ARGUMENTS, IN_ARGUMENTS, comm))             \
    X(Alltoallv, (OUTV_PARAMETERS, INV_PARAMETERS, MPI_Comm comm), (OUTV_ARGUMENTS, INV_ARGUMENTS, comm))        \
    X(Comm_dup, (MPI_Comm comm, MPI_Comm *made), (comm, made))                                                   \
    X(Comm_split, (MPI_Comm comm, int colour, int key, MPI_Comm *made), (comm, colour, key, made))               \
    X(Comm_free, (MPI_Comm *comm), (comm))                                                                       \
    X(Cart_create, (MPI_Comm comm, int axes, const int sizes[], const int periods[], int reorder, MPI_Comm *made), \
      (comm, axes, sizes, periods, reorder, made))

#define WRAP(name, parameters, arguments)                                                                        \
    static long name##_count;                                                                                    \
    static double name##_seconds;                                                                                \
    int MPI_##name parameters {                                                                                  \
        double start = now();                                                                                    \
        int result = PMPI_##name arguments;                                                                      \
        name##_seconds += now() - start;                                                                         \
        name##_count++;                                                                                          \
        return result;                                                                                           \
    }
CALLS(WRAP)

static double started;

int MPI_Init(int *argc, char ***argv) {
    int result = PMPI_Init(argc, argv);
    started = now();
    return result;
}

int MPI_Finalize(void) {
    double elapsed = now() - started;
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char path[32];
    snprintf(path, sizeof path, "counter.%d", rank);
    FILE *file = fopen(path, "w");
    require(file != NULL, "the current folder is writable");
#define PRINT(name, parameters, arguments)                                                                       \
    if (name##_count > 0)                                                                                        \
        fprintf(file, "MPI_" #name ".count %ld\nMPI_" #name ".time_s %.9f\n", name##_count, name##_seconds);
    CALLS(PRINT)
    fprintf(file, "elapsed_s %.9f\n", elapsed);
    fclose(file);
    return PMPI_Finalize();
}
