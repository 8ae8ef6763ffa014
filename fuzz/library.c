// The first input of the `code` target: accessors, a jump table, loops, inlining and a tail call.
struct object {
    int rank, size;
    struct object *group;
    long extent;
};

extern struct object *pool;
int fail(int code);

static inline int checked(const struct object *object, int *out, int value) {
    if (!object)
        return fail(5);
    *out = value;
    return 0;
}

int PMPI_Comm_rank(struct object *comm, int *rank) { return checked(comm, rank, comm->rank); }
int PMPI_Comm_size(struct object *comm, int *size) { return checked(comm, size, comm->group->size); }
int PMPI_Type_size(unsigned type, int *size) {
    *size = type >> 30 == 1 ? (int)(type >> 8 & 0xff) : (int)pool[type & 0xffff].extent;
    return 0;
}

int PMPI_Send(double *cells, int count, int mode) {
    for (int round = 0; round < mode; round++)
        for (int cell = 1; cell < count; cell++)
            cells[cell] += cells[cell - 1] / count;
    switch (mode) {
    case 0: return fail(count) + 1;
    case 1: return __atomic_add_fetch(&pool->size, count, __ATOMIC_SEQ_CST);
    case 2: return count % mode ? fail(2) : 3;
    case 3: return PMPI_Comm_rank(pool, &count);
    case 4: return (int)cells[count];
    default: return fail(mode);
    }
}
