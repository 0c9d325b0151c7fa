"""Runs before a program that the CLI reads from, and ends it once the CLI has gone.

Its input is closed then, but a write to its output would block for ever.
"""

import os
import select
import threading
import time

_CLEAN_UP_SECONDS = 2  # for a program that notices the end of its input by itself


def exit_after_hang_up() -> None:
    poll = select.poll()
    poll.register(0, select.POLLHUP)
    poll.poll()
    time.sleep(_CLEAN_UP_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=exit_after_hang_up, daemon=True).start()
