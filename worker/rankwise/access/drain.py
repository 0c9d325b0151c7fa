"""Runs before a program whose input is piped, and discards what that leaves unread.

With input stuck in the pipe, containerd would never report the program's exit.
"""

import contextlib
import os
import select
import time


def drain_after_exit() -> None:
    program = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        if os.fork() == 0:  # so that it is no child of the program
            os.closerange(1, 3)
            with contextlib.suppress(ProcessLookupError):
                while True:
                    os.kill(program, 0)
                    time.sleep(0.2)
            while select.select([0], [], [], 5)[0] and os.read(0, 2**16):
                pass
    finally:
        os._exit(0)


if __name__ == "__main__":
    drain_after_exit()
