"""Rank 0 is late for each barrier, as it applies a boundary in pure Python. It times its parts."""

import time

from mpi4py import MPI


def apply_boundary(cells):
    total = 0
    for cell in range(cells):  # @loop
        total += cell * cell % 7  # @body
    return total


def rest():
    time.sleep(0.004)  # @rest


def weigh(cell):
    return sum(range(cell, cell + 300))


def step():
    start = time.thread_time()
    if MPI.COMM_WORLD.rank == 0:
        apply_boundary(300_000)
    middle = time.thread_time()
    sorted(range(1500), key=weigh)  # @callback
    times["apply_boundary"] += middle - start
    times["weigh"] += time.thread_time() - middle
    rest()
    MPI.COMM_WORLD.Barrier()  # @barrier


times = {"apply_boundary": 0, "weigh": 0}
for _ in range(50):
    step()
with open(f"notes.{MPI.COMM_WORLD.rank}", "w") as notes:
    notes.writelines(f"{name} {value}\n" for name, value in times.items())
