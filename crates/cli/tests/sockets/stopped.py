"""Writes to a reader that has been stopped for so long that the writer has shrunk its ring."""

import json
import os
import signal
import socket
import subprocess
import time

MESSAGE = b"not zeroes" * 100


def has_crossed() -> bool:
    status = json.loads(subprocess.check_output(["cordage", "status", "--json"]))
    ends = status["sockets"]
    return len(ends) == 2 and all(end["path"] == "fabric" and end["sent_bytes"] for end in ends)


def exchange(connection: socket.socket, times: int) -> None:
    for _ in range(times):
        connection.sendall(MESSAGE * 20)
        assert connection.recv(len(MESSAGE) * 20, socket.MSG_WAITALL) == MESSAGE * 20


listener = socket.create_server(("127.0.0.1", 0))
if not (echo := os.fork()):
    connection = listener.accept()[0]
    while data := connection.recv(1 << 16):
        connection.sendall(data)
    os._exit(0)

connection = socket.create_connection(listener.getsockname())
exchange(connection, 20)
while not has_crossed():
    exchange(connection, 20)
exchange(connection, 20)
# The reader says how far it has read, and only an empty ring shrinks.
time.sleep(0.1)
os.kill(echo, signal.SIGSTOP)
time.sleep(1.5)
connection.sendall(MESSAGE)
time.sleep(0.1)
os.kill(echo, signal.SIGCONT)
assert connection.recv(len(MESSAGE), socket.MSG_WAITALL) == MESSAGE
exchange(connection, 20)
