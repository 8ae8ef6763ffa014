"""hung.py WAY: a parent and two workers hang on a pipe, on sockets or on a lock."""

import os
import socket
import sys
import threading


def fill_pipe():
    os.write(pipe[1], bytes(1 << 20))  # @fill


def listen_to_parent():
    socket.create_connection(server.getsockname()).recv(1)  # @receive


def take_twice():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()  # @lock


pipe, server = os.pipe(), socket.create_server(("127.0.0.1", 0))
for _ in range(2):
    if os.fork() == 0:
        {"pipe": fill_pipe, "socket": listen_to_parent, "lock": take_twice}[sys.argv[1]]()
        os._exit(0)
accepted = [server.accept() for _ in range(2) if sys.argv[1] == "socket"]
os.wait()  # @wait
