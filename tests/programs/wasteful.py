"""wasteful.py MODE ill|cured SECONDS: as wasteful.c, for what is particular to Python."""

import multiprocessing
import os
import sys
import threading
import time


def count_up(turns):
    total = 0
    for number in range(turns):
        total += number * number % 7
    return total


def share_out():
    kind = threading.Thread if is_ill else multiprocessing.Process
    workers = [kind(target=count_up, args=(3_000_000,)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def multiply():
    return matrix @ matrix  # @slow_library


mode, is_ill, seconds = sys.argv[1], sys.argv[2] == "ill", float(sys.argv[3])
if mode == "slow_library":
    import numpy

    matrix = numpy.random.rand(300, 300)
take_step = {"slow_library": multiply, "gil_contention": share_out}[mode]
with open("start.0.new", "w") as arrival:
    print(os.getpid(), file=arrival)
os.rename("start.0.new", "start.0")
while not os.path.exists("start"):
    time.sleep(0.01)
start, steps = time.monotonic(), 0
while time.monotonic() < start + seconds:
    take_step()
    steps += 1
with open("notes.0", "w") as notes:
    print(f"steps {steps}\ntime_s {time.monotonic() - start}", file=notes)
