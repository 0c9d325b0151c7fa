"""Lets a command clean up when it is told to end, as it does after Ctrl-C."""

import contextlib
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into SystemExit. One that is ignored, as under nohup, stays so."""
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
