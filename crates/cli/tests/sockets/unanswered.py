"""An echo, until SIGUSR1 has the client ask a question. The server answers when it gets one too."""

import signal
import socket
import sys

MESSAGE, QUESTION = b"m" * 20_000, b"q" * 20_000


def receive(connection: socket.socket) -> bytes:
    return connection.recv(len(MESSAGE), socket.MSG_WAITALL)


def serve(address: tuple[str, int]) -> None:
    connection = socket.create_server(address).accept()[0]
    while receive(connection) == MESSAGE:
        connection.sendall(MESSAGE)
    print("asked", flush=True)
    signal.sigwait([signal.SIGUSR1])
    connection.sendall(MESSAGE)
    print("answered", flush=True)
    receive(connection)


def ask(address: tuple[str, int]) -> None:
    connection = socket.create_connection(address)
    while not signal.sigpending():
        connection.sendall(MESSAGE)
        assert receive(connection) == MESSAGE
    connection.sendall(QUESTION)
    assert receive(connection) == MESSAGE


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
try:
    {"serve": serve, "ask": ask}[sys.argv[1]]((sys.argv[2], int(sys.argv[3])))
    print("ended", flush=True)
except OSError as error:
    print("ended by", type(error).__name__, flush=True)
