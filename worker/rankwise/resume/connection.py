"""A rank's connection to its agent's snapshot service."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rankwise import startup
from rankwise.errors import RestoreError
from rankwise.protocol import codec
from rankwise.protocol.sessions import Open, Opened, RankOrder, RankReport, ReadAnswer, socket_path
from rankwise.protocol.snapshots import SPAN_BYTES, Fetch, Snapshot, Span

_MAX_FILES = 8


class Unusable(RestoreError):
    """Trying the same snapshot or checkpoint again will not help, but an earlier one may."""


class AgentConnection:
    """Opens a session, which waits until the job has decided what it restores."""

    def __init__(self, rank: int | None, label: str, group_size: int | None) -> None:
        self._socket = _open(rank, label, group_size)
        self.files = socket.recv_fds(self._socket, 1, _MAX_FILES)[1]
        for fd in self.files:
            os.set_inheritable(fd, False)
        self._unread = b""
        if (line := self._read_line()) is None:
            raise ConnectionResetError("the agent has closed the connection")
        self.opened = codec.loads(Opened, line)
        self._report, self._lock = RankReport(), threading.Lock()

    def orders(self) -> Iterator[RankOrder]:
        """Ends when the connection does."""
        with contextlib.suppress(OSError):
            while (line := self._read_line()) is not None:
                yield codec.loads(RankOrder, line)

    def report(self, **changes: Any) -> None:
        """Sends the rank's report, with these fields changed. Any thread may call it."""
        with self._lock, contextlib.suppress(OSError):
            self._report = replace(self._report, **changes)
            self._socket.sendall(codec.dump_line(self._report))

    def close(self) -> None:
        """Also ends `orders`, and the connection of any process that was forked from this one."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read_line(self) -> bytes | None:
        while b"\n" not in self._unread:
            if not (data := self._socket.recv(2**16)):
                return None
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line


class SnapshotReader:
    """Reads the files of a snapshot's ranks through the agent, whichever pods hold them."""

    def __init__(self, snapshot: Snapshot, procs: int) -> None:
        self._snapshot, self._procs = snapshot, procs
        self._socket = _open(None, "", None, is_for_reading=True)
        self._answers = self._socket.makefile("rb")

    def read(self, rank: int, offset: int, length: int) -> bytearray:
        (node, local_rank), data = divmod(rank, self._procs), bytearray(length)
        for start in range(0, length, SPAN_BYTES):
            target = memoryview(data)[start : start + SPAN_BYTES]
            span = Span(local_rank, offset + start, len(target))
            self._socket.sendall(codec.dump_line(Fetch(node, self._snapshot, False, span)))
            line = self._answers.readline()
            if line and (problem := codec.loads(ReadAnswer, line).problem):
                raise Unusable(f"a rank {problem}")
            if self._answers.readinto(target) < len(target):
                raise ConnectionResetError("the agent has closed the connection")
        return data

    def close(self) -> None:
        self._answers.close()
        self._socket.close()


def _open(
    rank: int | None, label: str, group_size: int | None, is_for_reading: bool = False
) -> socket.socket:
    secret, _, name = os.environ[startup.SNAPSHOTS].partition(":")
    attempt = int(os.environ[startup.ATTEMPT])
    request = Open(secret, attempt, os.getpid(), rank, label, group_size, is_for_reading)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)  # the script may have set a default
    connection.connect(socket_path(name))
    connection.sendall(codec.dump_line(request))
    return connection
