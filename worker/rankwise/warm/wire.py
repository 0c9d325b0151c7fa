"""A standby's connection to its agent."""

import contextlib
import os
import select
import sys
from typing import NoReturn

from rankwise.protocol import codec, standby
from rankwise.protocol.standby import StandbyOrder, StandbyReport


class Wire:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd, self._identity, self._unread = fd, os.fstat(fd), b""
        self._command, self._folder = sys.orig_argv[:], os.getcwd()

    def receive(self, seconds: float | None) -> StandbyOrder | None:
        while b"\n" not in self._unread:
            if not select.select([self._fd], [], [], seconds)[0]:
                return None
            if not (data := os.read(self._fd, 1 << 20)):
                os._exit(0)  # the agent has gone, and the script must not run without it
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return codec.loads(StandbyOrder, line)

    def send(self, notice: StandbyReport) -> None:
        with contextlib.suppress(OSError):
            if self._is_ours():
                os.write(self._fd, standby.encode(notice))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_ours():
                os.close(self._fd)

    def start_cold(self, env: dict[str, str]) -> NoReturn:
        """The same command in the same process, from the very beginning."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os.chdir(self._folder)
        os.execve(sys.executable, self._command, env)

    def _is_ours(self) -> bool:
        """The script may have closed the descriptor, and opened something else."""
        return os.path.samestat(self._identity, os.fstat(self._fd))
