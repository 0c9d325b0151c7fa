"""A standby's connection to its agent."""

import contextlib
import os
import select
import socket
import sys
from typing import NoReturn

from rankwise.probe.connection import OwnedDescriptor
from rankwise.protocol import codec, standby
from rankwise.protocol.standby import StandbyOrder, StandbyReport


class AgentConnection:
    """The standby's end of its socket pair, and the command and folder that it started with.

    The standby uses it until its release, and the import check after that. By then the script is
    running, so `send` and `close` allow for its having closed the descriptor.
    """

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd, self._descriptor, self._unread = fd, OwnedDescriptor(fd), b""
        self._command, self._folder = sys.orig_argv[:], os.getcwd()

    def receive(self, seconds: float | None) -> StandbyOrder | None:
        """The next order, or None if none comes within `seconds`. Exits if the agent has gone."""
        while b"\n" not in self._unread:
            if not select.select([self._fd], [], [], seconds)[0]:
                return None
            if not (data := os.read(self._fd, 1 << 20)):
                os._exit(0)  # the agent has gone, and the script must not run without it
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        order = codec.loads(StandbyOrder, line)
        for index, word in order.changed_words.items():
            self._command[index] = word
        if order.streams_socket is not None:
            _take_streams(order.streams_socket)
        return order

    def send(self, report: StandbyReport) -> None:
        with contextlib.suppress(OSError):
            if self._descriptor.is_intact():
                os.write(self._fd, standby.encode(report))

    def close(self) -> None:
        self._descriptor.close()

    def start_cold(self, env: dict[str, str]) -> NoReturn:
        """Executes the same command again in this process, which keeps its pid and its output."""
        _flush()
        os.chdir(self._folder)
        os.execve(sys.executable, self._command, env)


def _take_streams(fd: int) -> None:
    """Replaces the standard streams with those that are waiting on this socket."""
    _flush()
    with socket.socket(fileno=fd) as source:
        for number, stream in enumerate(socket.recv_fds(source, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
