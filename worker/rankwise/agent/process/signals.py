"""Which signals stop a node, and which are only passed on to its ranks."""

import asyncio
import signal
from collections.abc import Callable


def handle(stop: Callable[[int], None], forward: Callable[[int], None]) -> None:
    """Installs the handlers on the running loop. Each callback gets the signal's number."""
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        loop.add_signal_handler(number, stop, number)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        loop.add_signal_handler(signal.SIGHUP, stop, signal.SIGHUP)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        loop.add_signal_handler(number, forward, number)
