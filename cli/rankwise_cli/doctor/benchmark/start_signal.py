"""Keeps the ranks taking steps until the CLI tells them to start measuring.

Standbys load once the ranks step steadily. They would disturb the timings while they load, and the
restart is warm only after they have. Ranks cannot see when that is, but the CLI reads it in the
logs, and then connects to a port of rank 0.
"""

import select
import socket
import time
from collections.abc import Callable

from .measure import Rank
from .records import Waiting, emit

STEP_SECONDS = 0.1


def wait(rank: Rank, step: Callable[[], object], limit: float) -> None:
    """The limit, in seconds, is for a CLI that has gone or cannot reach rank 0."""
    listener = socket.create_server(("127.0.0.1", 0)) if rank.index == 0 else None
    if listener:
        emit(Waiting(listener.getsockname()[1]))
    deadline = time.monotonic() + limit
    while True:
        is_due = listener is not None and (_was_called(listener) or time.monotonic() > deadline)
        if rank.total(int(is_due)):
            break
        step()
        time.sleep(STEP_SECONDS)
    if listener:
        listener.close()


def _was_called(listener: socket.socket) -> bool:
    if not select.select([listener], [], [], 0)[0]:
        return False
    listener.accept()[0].close()
    return True
