"""The worker's stdout and stderr, shared by many threads one whole line at a time."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rankwise.text import plain

STDOUT, STDERR = 1, 2

HEADING = "[rankwise] output of attempt "

_headings: dict[int, str] = {}
_lock = threading.RLock()  # one for both streams, since they are often the same pipe
# A stalled log reader must not stop the event loop, and with it the heartbeats.
_logger = ThreadPoolExecutor(max_workers=1)
_copy: Callable[[str], None] | None = None


def copy_to(copy: Callable[[str], None] | None) -> None:
    """From now on `copy`, which must not block, gets each text just before it is written."""
    global _copy
    _copy = copy


def write(stream: int, text: str) -> None:
    """Writes all of the text, blocking while the reader is behind.

    Errors are ignored, since a log reader that has gone is no reason to stop training.
    """
    data = memoryview(text.encode(errors="backslashreplace"))
    with _lock, contextlib.suppress(OSError):
        if copy := _copy:
            copy(text)
        while data:
            data = data[os.write(stream, data) :]


def is_writing() -> bool:
    """Whether another thread is in `write`, which lasts only while the reader is behind."""
    if is_free := _lock.acquire(blocking=False):
        _lock.release()
    return not is_free


def head_output(attempt: int) -> None:
    """Puts a heading before the attempt's first output, for `rankwise logs --attempt`.

    Each stream gets its own, since a pod's log mixes the two in any order.
    """
    _headings.update(dict.fromkeys((STDOUT, STDERR), f"{HEADING}{attempt}\n"))


def write_output(stream: int, text: str) -> None:
    """Writes a rank's output, after the attempt's heading if that is still due."""
    with _lock:
        write(stream, _headings.pop(stream, "") + text)


def log(message: str) -> None:
    """Writes a message of Rankwise's own to stderr, without blocking."""
    lines = "".join(f"[rankwise] {line}\n" for line in plain(message).split("\n"))
    _logger.submit(write, STDERR, lines)


def flush() -> None:
    """Waits until all that `log` has been given is written."""
    _logger.submit(lambda: None).result()
