"""Writes to the volume from a process of its own.

A thread would not do. A new process inherits the agent's descriptors and closes them, and on NFS
or FUSE each `close` waits for the volume. So the agent could not start ranks while it hung.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

# How long the volume may take no data before the agent stops waiting for it.
STALL_SECONDS = 30.0
# A copy is flushed in pieces of this size, so that it shows progress and fills no page cache.
_PIECE_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**20
_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve()"
_PROGRESS, _DONE = "progress", "done"


class Writer:
    """Starts the process when it is first needed. Calls block, and raise OSError.

    One thread makes the calls, and any other may `kill` it.
    """

    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        self._process: subprocess.Popen[bytes] | None = None

    def append(self, file: Path, offset: int, data: bytes) -> None:
        """Cuts off whatever a failed call has left beyond `offset`, and adds the data."""
        self._call(_append, str(file), offset, data)

    def copy(self, source: Path, target: Path, size: int) -> None:
        """Copies the first `size` bytes. The target is readable only by its owner."""
        self._call(_copy, str(source), str(target), size)

    def kill(self) -> None:
        """Ends the process without waiting for it, even in the middle of a call."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        """Ends the process. A later call starts another."""
        if process := self._process:
            with contextlib.suppress(OSError), process:
                process.kill()
            self._process = None

    def _call(self, *request: object) -> None:
        process = self._process = self._process or _start()
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(pickle.dumps(request))
            process.stdin.flush()
            while (answer := pickle.load(process.stdout)) == _PROGRESS:
                self._on_progress()
        except (EOFError, OSError):
            self.close()
            raise OSError("the process that writes to it has ended") from None
        if isinstance(answer, OSError):
            raise answer


def _start() -> "subprocess.Popen[bytes]":
    worker = Path(__file__).parents[3]  # a folder, or the zip file
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _PROGRAM, worker, "rankwise-writer"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def serve() -> None:
    """The process itself. It ends with an EOFError once the agent is gone."""

    def answer(word: object) -> None:
        os.write(sys.stdout.fileno(), pickle.dumps(word))

    while True:
        work, *arguments = pickle.load(sys.stdin.buffer)
        try:
            for _ in work(*arguments):
                answer(_PROGRESS)
        except OSError as error:
            answer(error)
        else:
            answer(_DONE)


def _append(file: str, offset: int, data: bytes) -> Iterator[None]:
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with open(file, "ab") as log:  # closing it is what shows the data to other machines
        if log.tell() > offset:
            log.truncate(offset)
        log.write(data)
    yield


def _copy(source: str, target: str, size: int) -> Iterator[None]:
    descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "wb") as copy, open(source, "rb") as original:
        copied = 0
        while block := original.read(min(_BLOCK_BYTES, size - copied)):
            copied += copy.write(block)
            if copied % _PIECE_BYTES == 0 or (copied == size and size > _BLOCK_BYTES):
                copy.flush()
                os.fsync(descriptor)
                with contextlib.suppress(OSError, AttributeError):  # macOS lacks it
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            yield
