#pragma once

typedef unsigned long handle;

#define OPAQUE_WORLD 0x5eed0000beef0001ul
#define OPAQUE_INT 0x5eed0000beef0802ul

int MPI_Init(int *argc, char ***argv);
int MPI_Finalize(void);
int MPI_Barrier(handle comm);
int MPI_Send(const void *buffer, int count, handle type, int peer, int tag, handle comm);
