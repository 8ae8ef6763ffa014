// groups [fleeting]: four ranks send on communicators of every kind, made before the gate `start` and after it,
// and note what they send to each world rank. With `fleeting`, some are gone before anyone can look into them.
#include "job.h"

enum { KINDS = 7 };

static double messages[4], bytes[4];
static MPI_Group everyone;

static void make(MPI_Comm comms[KINDS]) {
    MPI_Comm_split(WORLD, rank % 2, -rank, &comms[0]);
    MPI_Comm_dup(WORLD, &comms[1]);
    MPI_Comm_dup(WORLD, &comms[2]);
    MPI_Cart_create(WORLD, 2, (int[]){2, 2}, (int[]){1, 1}, 1, &comms[3]);
    MPI_Cart_sub(comms[3], (int[]){0, 1}, &comms[4]);
    MPI_Intercomm_create(comms[0], 0, WORLD, rank % 2 ? 2 : 3, 0, &comms[5]);
    MPI_Intercomm_merge(comms[5], rank % 2 == 0, &comms[6]);
}

// Sends to the next rank. The size tells this message from all others, so a wrong match cannot pass.
static void post(MPI_Comm comm, int size, MPI_Request *request) {
    static char out[256];
    int own, peers, is_inter, next, world_rank;
    MPI_Group group;
    MPI_Comm_rank(comm, &own);
    MPI_Comm_test_inter(comm, &is_inter);
    is_inter ? MPI_Comm_remote_group(comm, &group) : MPI_Comm_group(comm, &group);
    MPI_Group_size(group, &peers);
    next = (own + 1) % peers;
    MPI_Group_translate_ranks(group, 1, &next, everyone, &world_rank);
    MPI_Group_free(&group);
    MPI_Issend(out, size, MPI_CHAR, next, 0, comm, request);
    messages[world_rank] += 1;
    bytes[world_rank] += size;
}

static void receive(MPI_Comm comm) {
    static char in[256];
    MPI_Status status;
    MPI_Recv(in, sizeof in, MPI_CHAR, MPI_ANY_SOURCE, 0, comm, &status);
}

// The receives come in the opposite order, which only works if duplicates are told apart.
static void use(MPI_Comm *comms, int count, int first_size) {
    MPI_Request requests[KINDS];
    MPI_Status statuses[KINDS];
    for (int at = 0; at < count; at++)
        post(comms[at], first_size + 4 * at + rank, &requests[at]);
    for (int at = count - 1; at >= 0; at--)
        receive(comms[at]);
    MPI_Waitall(count, requests, statuses);
}

int main(int argc, char **argv) {
    MPI_Comm before[KINDS], after[KINDS], brief;
    (void)argv;
    join_world();
    MPI_Comm_group(WORLD, &everyone);
    make(before);
    gate("start", rank);
    make(after);
    use(before, KINDS, 1);
    use(after, KINDS, 40);
    // One handle stands for other ranks each time.
    for (int round = 0; round < 4; round++) {
        if (argc > 1) {
            MPI_Group shuffled;
            MPI_Group_incl(everyone, 4, (int[][4]){{0, 2, 1, 3}, {3, 2, 1, 0}, {0, 1, 2, 3}, {0, 3, 1, 2}}[round], &shuffled);
            MPI_Comm_create(WORLD, shuffled, &brief);
        } else
            MPI_Comm_split(WORLD, round % 2 ? rank / 2 : rank % 3 == 0, round < 2 ? rank : -rank, &brief);
        use(&brief, 1, 100 + 4 * round);
        MPI_Comm_free(&brief);
    }
    MPI_Comm_split(WORLD, 0, rank % 2, &brief);
    for (int peer = 0; peer < 4; peer++) {
        note_figure((char[]){'0' + peer, 0}, "messages", messages[peer]);
        note_figure((char[]){'0' + peer, 0}, "bytes", bytes[peer]);
    }
    gate("stop", rank);
    return leave_world();
}
