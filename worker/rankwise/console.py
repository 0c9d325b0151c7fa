"""The worker's stdout and stderr, shared by many threads one whole line at a time."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from rankwise.text import plain

STDOUT, STDERR = 1, 2

HEADING = "[rankwise] output of attempt "

_headings: dict[int, str] = {}
_lock = threading.RLock()  # one for both streams, which are often the same pipe
# A stalled log reader must not stop the event loop, and with it the heartbeats.
_logger = ThreadPoolExecutor(max_workers=1)


def write(stream: int, text: str) -> None:
    """Blocks while the reader is behind. A reader that has gone is no reason to stop training."""
    data = memoryview(text.encode(errors="backslashreplace"))
    with _lock, contextlib.suppress(OSError):
        while data:
            data = data[os.write(stream, data) :]


def head_output(attempt: int) -> None:
    """For `rankwise logs --attempt`. On each stream, since a pod's log mixes them in any order."""
    _headings.update(dict.fromkeys((STDOUT, STDERR), f"{HEADING}{attempt}\n"))


def write_output(stream: int, text: str) -> None:
    with _lock:
        write(stream, _headings.pop(stream, "") + text)


def log(message: str) -> None:
    lines = "".join(f"[rankwise] {line}\n" for line in plain(message).split("\n"))
    _logger.submit(write, STDERR, lines)
