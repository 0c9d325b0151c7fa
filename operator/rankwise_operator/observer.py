"""Follows a coordinator's report."""

import asyncio
import contextlib
from collections.abc import Callable

from rankwise.protocol import channel as wire
from rankwise.protocol.messages import Heartbeat, Observe, Report

# After this much silence the observer sends a heartbeat, and after twice this it hangs up. That is
# sooner than the other pods turn unready when node 0 has gone silent.
QUIET_SECONDS = 8.0
MAX_REDIAL_SECONDS = 5.0
# A pause after each message, so that a flood from one job cannot take all the operator's time.
PAUSE_SECONDS = 0.02


class Observer:
    """Keeps a connection to one coordinator, and holds its latest report.

    It dials in the background from its creation until `close`, and again whenever the connection
    breaks. It calls `on_change` for each report, when the connection is lost, and when the first
    dial fails. `has_tried` is false until that first dial has had a result. The operator and local
    mode both use it.
    """

    def __init__(self, host: str, port: int, token: str, on_change: Callable[[], None]) -> None:
        self.address = host, port
        self.report: Report | None = None  # the last one heard
        self.is_connected = self.has_tried = False
        self._token, self._on_change = token, on_change
        self._task = asyncio.create_task(self._follow())

    def close(self) -> None:
        self._task.cancel()

    async def _follow(self) -> None:
        delay = 0.1
        while not self._task.cancelling():
            with contextlib.suppress(*wire.BROKEN):
                channel, _ = await wire.dial(*self.address, self._token)
                with contextlib.closing(channel):
                    await self._listen(channel)
            if self.is_connected or not self.has_tried:
                self.is_connected, self.has_tried, delay = False, True, 0.1
                self._on_change()
            await asyncio.sleep(delay)
            delay = min(delay * 1.5, MAX_REDIAL_SECONDS)

    async def _listen(self, channel: wire.Channel) -> None:
        """Takes reports until the connection breaks or a heartbeat goes unanswered."""
        channel.send(Observe())
        asked = False
        while not self._task.cancelling():
            try:
                async with asyncio.timeout(QUIET_SECONDS):
                    message = await channel.receive()
            except TimeoutError:
                if asked:
                    raise
                channel.send(Heartbeat(0))
                asked = True
                continue
            asked = False
            if isinstance(message, Report):
                self.report, self.is_connected, self.has_tried = message, True, True
                self._on_change()
            await asyncio.sleep(PAUSE_SECONDS)
