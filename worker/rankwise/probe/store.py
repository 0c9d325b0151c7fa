"""Keeps a rank from dialling PyTorch's store before it listens, which costs up to a second."""

import contextlib
import socket
import time
from datetime import timedelta

_POLL_SECONDS = 0.005
_DIALS_PER_SECOND = 5000  # by all of a large job's ranks together
_MAX_SECONDS = 10.0  # after this, PyTorch's own backoff hardly matters


def await_store(
    host: str, port: int, rank: int, world_size: int, timeout: timedelta, *_: object, **__: object
) -> None:
    """It takes the arguments of PyTorch's `_create_c10d_store`."""
    deadline = time.monotonic() + min(_MAX_SECONDS, timeout.total_seconds() / 10)
    while rank != 0 and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            socket.create_connection((host, port), timeout=1).close()
            return
        time.sleep(max(_POLL_SECONDS, world_size / _DIALS_PER_SECOND))
