"""A small process that passes requests on to the inbox.

gRPC's threads do not survive the forks of a data loader, and a write to a stalled file server cannot be interrupted.
In a process of their own, neither can crash or hang training. It ends when its socket closes.
"""

from __future__ import annotations

import dataclasses
import json
import os
import socket
import struct
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from monitor.accuracy.online.inbox import Answer, Inbox, Request
from monitor.accuracy.online.link import Link

_LENGTH = struct.Struct("<I")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Courier:
    def __init__(self, link: Link) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)  # the program may have set a default
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import run; run()", json.dumps(dataclasses.asdict(link))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={"GRPC_VERBOSITY": "NONE", **os.environ, "PYTHONPATH": _search_path(), "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C ends training, whose last calls are still to be sent
            )

    def wait_until_ready(self) -> None:
        _receive(self._socket)

    def ask(self, request: Request) -> Answer:
        _send(self._socket, request.encode())
        return Answer.decode(_receive(self._socket))

    def end(self) -> None:
        """Also ends an `ask` in another thread."""
        self._process.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def let_go(self) -> None:
        """Closes this process's end of the socket, and leaves the courier alone."""
        self._socket.close()


def run() -> None:
    link = Link(**json.loads(sys.argv[1]))
    if link.directory:
        ask = Inbox(Path(link.directory)).answer
    else:
        from monitor.accuracy.online.rpc import connect

        ask = connect(link)  # type: ignore[assignment]
    with socket.socket(fileno=0) as training, suppress(ConnectionError):
        training.settimeout(None)
        _send(training, b"")
        while True:
            _send(training, ask(_receive(training)))


def _search_path() -> str:
    """Python's own modules come first: MindSpore's amp puts a directory with a `math.py` ahead of them."""
    own = sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")
    return os.pathsep.join(map(os.path.abspath, [*filter(None, own), *sys.path]))


def _send(peer: socket.socket, data: bytes) -> None:
    peer.sendall(_LENGTH.pack(len(data)) + data, _NO_SIGPIPE)


def _receive(peer: socket.socket) -> bytes:
    return _exactly(peer, *_LENGTH.unpack(_exactly(peer, _LENGTH.size)))


def _exactly(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := peer.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionError("the process that sends has ended")
        data += more
    return data
