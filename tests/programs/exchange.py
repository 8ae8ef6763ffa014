"""Two ranks exchange buffers through mpi4py, which loads MPI only when it is imported."""

import os
import time

RANK = int(os.environ["OMPI_COMM_WORLD_RANK"])


def gate(name):
    """As in stage.c."""
    with open(f"{name}.{RANK}", "w") as file:
        print(os.getpid(), file=file)
    while not os.path.exists(name):
        os.stat("in-use")
        time.sleep(0.002)


def exchange(world, status):
    buffer = bytearray(300)
    for _ in range(40):
        if RANK == 0:
            world.Send(buffer, dest=1)  # @send
        else:
            world.Recv(buffer, source=0, status=status)
    for _ in range(7):
        world.Barrier()  # @barrier


gate("import")
from mpi4py import MPI

gate("start")
exchange(MPI.COMM_WORLD, MPI.Status())
