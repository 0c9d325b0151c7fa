"""A probe's connection to its agent. It never waits, and it outlives whatever the script does."""

import contextlib
import os
import select
import socket

from rankwise.protocol import codec
from rankwise.protocol.samples import Hello


class Line:
    def __init__(self, port: int, hello: Hello) -> None:
        with socket.socket() as connection:
            connection.settimeout(5)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect(("127.0.0.1", port))
            connection.setblocking(False)
            self.fd = connection.detach()
        self._identity, self._unsent = os.fstat(self.fd), b""
        self.send(hello)

    def send(self, message: object) -> None:
        """While the agent is behind, the message is dropped: the next one says it all again."""
        self._flush()
        if not self._unsent:
            self._unsent = codec.dumps(message).encode(errors="replace") + b"\n"
            self._flush()

    def wait(self, seconds: float) -> bytes:
        """The agent's requests, if any come in time."""
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        if not poller.poll(seconds * 1000):
            return b""
        self._check()
        if not (requests := os.read(self.fd, 4096)):
            raise ConnectionResetError("the agent has gone")
        return requests

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._check()
            os.close(self.fd)

    def _flush(self) -> None:
        self._check()
        with contextlib.suppress(BlockingIOError):
            self._unsent = self._unsent and self._unsent[os.write(self.fd, self._unsent) :]

    def _check(self) -> None:
        """A script may close every descriptor, and its number may then be a checkpoint's."""
        if not os.path.samestat(self._identity, os.fstat(self.fd)):
            raise ConnectionAbortedError("the script has closed the probe's connection")
