"""Two ranks each receive from the other."""

import os

from mpi4py import MPI

rank = MPI.COMM_WORLD.rank
with open(f"start.{rank}", "w") as file:
    print(os.getpid(), file=file)
MPI.COMM_WORLD.Recv(bytearray(4), source=1 - rank)  # @receive
