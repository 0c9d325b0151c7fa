"""An agent's connection to the coordinator, redialled for as long as the agent lives."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable

from rankwise.agent.settings import Settings
from rankwise.console import log
from rankwise.protocol import channel as wire
from rankwise.protocol.channel import Channel
from rankwise.protocol.messages import Dismissal, Heartbeat, Join, NodeState, Order
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.queries import Query, Stacks
from rankwise.protocol.rank_state import RankState
from rankwise.protocol.timing import HEARTBEAT_SECONDS, LEASE_SECONDS

# A connection can die without a reset. This leaves time for two new ones within the lease.
SILENCE_SECONDS = LEASE_SECONDS / 3
COMPLAIN_SECONDS = 30.0
RECHECK_SECONDS = 10.0
RECHECKS_PER_SECOND = 50  # by all of a large job's agents together


class CoordinatorClient:
    def __init__(
        self,
        settings: Settings,
        address: tuple[str, int],
        introduce: Callable[[], Join],
        deliver: Callable[[Order | Dismissal], None],
        take_stacks: Callable[[], Awaitable[Stacks]],
    ) -> None:
        self.host = address[0]  # as an IP, once connected
        self._settings, self._address = settings, address
        self._introduce, self._deliver, self._take_stacks = introduce, deliver, take_stacks
        self._answering: asyncio.Task[None] | None = None
        self._channel: Channel | None = None
        self._incarnation = -1  # the newest coordinator seen
        self._acknowledged = -math.inf  # when we sent the latest message known to have arrived

    @property
    def has_lease(self) -> bool:
        return time.monotonic() - self._acknowledged < LEASE_SECONDS

    def send(self, state: NodeState | ProgressSample | RankState) -> None:
        """Safe to lose: the next connection starts with the whole state."""
        if self._channel:
            self._channel.send(state)

    async def flush(self, seconds: float) -> None:
        """Waits a while for the coordinator to have read all that was sent."""
        start = time.monotonic()
        if self._channel:
            self._channel.send(Heartbeat(start))
        while self._channel and self._acknowledged < start and time.monotonic() < start + seconds:
            await asyncio.sleep(0.005)

    async def stay_connected(self) -> None:
        since = complained = time.monotonic()
        while True:
            try:
                channel, welcome = await wire.dial(*self._address, self._settings.token)
            except wire.BROKEN as error:
                if time.monotonic() - complained >= COMPLAIN_SECONDS:
                    complained, (host, port) = time.monotonic(), self._address
                    log(f"no coordinator at {host} port {port}: {str(error) or 'timed out'}")
            else:
                with contextlib.closing(channel), contextlib.suppress(*wire.BROKEN):
                    if welcome.incarnation >= self._incarnation:
                        self._incarnation = welcome.incarnation
                        await self._converse(channel)
                since = complained = time.monotonic()
            await asyncio.sleep(0.05 if time.monotonic() - since < COMPLAIN_SECONDS else 0.25)

    async def follow_newest(self) -> None:
        """A replaced node 0 may still be running. The Service leads to its successor."""
        settings = self._settings
        while True:
            await asyncio.sleep(max(RECHECK_SECONDS, settings.place.nodes / RECHECKS_PER_SECOND))
            with contextlib.suppress(*wire.BROKEN):
                probe, welcome = await wire.dial(
                    settings.coordinator, settings.port, settings.token
                )
                probe.close()
                if settings.place.node == 0 and welcome.incarnation > settings.incarnation:
                    self._deliver(Dismissal("a newer agent has taken over node 0"))
                elif self._channel and welcome.incarnation > self._incarnation:
                    self._incarnation = welcome.incarnation
                    self._channel.close()

    async def _converse(self, channel: Channel) -> None:
        acknowledged = time.monotonic()
        self._channel, self.host = channel, channel.peer_host
        channel.send(self._introduce())
        beating = asyncio.create_task(_beat(channel))
        try:
            while True:
                message = await asyncio.wait_for(channel.receive(), SILENCE_SECONDS)
                if isinstance(message, Heartbeat):
                    acknowledged = message.sent
                self._acknowledged = acknowledged
                if not self.has_lease:
                    return  # this process was frozen, and what it reads now is stale
                if isinstance(message, Order | Dismissal):
                    self._deliver(message)
                elif isinstance(message, Query):
                    self._answering = asyncio.create_task(self._answer(channel))
        finally:
            self._channel = None
            beating.cancel()

    async def _answer(self, channel: Channel) -> None:
        channel.send(await self._take_stacks())


async def _beat(channel: Channel) -> None:
    while True:
        channel.send(Heartbeat(time.monotonic()))
        await asyncio.sleep(HEARTBEAT_SECONDS)
