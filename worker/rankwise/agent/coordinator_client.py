"""An agent's connection to the coordinator, found and dialled again for as long as it lives."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rankwise.agent.election import Election
from rankwise.agent.hosting import Host
from rankwise.agent.lease import RECONNECT_AFTER_SECONDS, Lease
from rankwise.agent.settings import Settings
from rankwise.console import log
from rankwise.protocol import channel as wire
from rankwise.protocol.channel import Channel
from rankwise.protocol.discovery import Found, find
from rankwise.protocol.messages import (
    Dismissal,
    Heartbeat,
    Join,
    Message,
    Order,
    Succession,
    Welcome,
)
from rankwise.protocol.queries import Query, Stacks
from rankwise.protocol.revisions import CodeRequest
from rankwise.protocol.snapshots import SnapshotOrder
from rankwise.protocol.standby import SharedImports
from rankwise.protocol.timing import HEARTBEAT_SECONDS

WARN_EVERY_SECONDS = 30.0  # while there is no coordinator
REDIAL_SECONDS, SLOW_REDIAL_SECONDS = 0.05, 0.25
# How often to look for a coordinator with a better claim, and the limit for a large job as a whole.
RECHECK_SECONDS = 10.0
RECHECKS_PER_SECOND = 50
# The limit for a large job's dials of one pod that answers, but has no coordinator to offer.
REDIALS_PER_SECOND = 500

Instruction = Order | Dismissal | SnapshotOrder | SharedImports | CodeRequest


@dataclass(frozen=True)
class Callbacks:
    """How the client reaches its agent."""

    make_join: Callable[[], Join]
    on_instruction: Callable[[Instruction], None]
    take_stacks: Callable[[], Awaitable[Stacks]]
    is_exiting: Callable[[], bool]  # it may have said goodbye, and must then join nobody else


class CoordinatorClient:
    """Holds the connection and the lease, and passes the coordinator's orders to the agent.

    `election` decides whom it joins, and when `host` is to start a coordinator in this pod.
    """

    def __init__(
        self, settings: Settings, election: Election, host: Host, callbacks: Callbacks
    ) -> None:
        self.host = settings.coordinator  # the coordinator's IP, once connected
        self._settings, self._election, self._own = settings, election, host
        self._callbacks = callbacks
        self._answering: asyncio.Task[None] | None = None
        self._channel: Channel | None = None
        self._address: tuple[str, int] | None = None  # of the latest connection
        self._better: Found | None = None  # a coordinator to go to from the present one
        self._stamp: float | None = None  # of the latest echo on this connection
        self._lease = Lease()
        self._lost_at = self._warned_at = time.monotonic()

    @property
    def has_lease(self) -> bool:
        return self._lease.is_held(time.monotonic())

    def send(self, message: Message) -> None:
        """Drops the message if there is no connection. The next one starts with the whole state."""
        if self._channel:
            self._channel.send(message)

    async def dial_again(self) -> Channel:
        """Opens another connection to the same coordinator, or raises one of `channel.BROKEN`."""
        if not self._address:
            raise ConnectionError("there is no coordinator")
        return (await wire.dial(*self._address, self._settings.token))[0]

    async def flush(self, seconds: float) -> None:
        """Waits up to `seconds` for the coordinator to have read all that was sent."""
        start = time.monotonic()
        self.send(Heartbeat(start, self._stamp))
        while self._channel and time.monotonic() < start + seconds:
            if self._lease.was_renewed_since(start):
                return
            await asyncio.sleep(0.005)

    async def stay_connected(self) -> None:
        while True:
            found, self._better = self._better or await self._search(), None
            if not found:
                continue
            channel, welcome = found
            with contextlib.closing(channel), contextlib.suppress(*wire.BROKEN):
                if not (self._election.contact and self._callbacks.is_exiting()):
                    await self._receive_orders(channel, welcome)
            self._lost_at = self._warned_at = time.monotonic()
            if not self._better and not self._election.has_successor:
                await asyncio.sleep(REDIAL_SECONDS)

    async def follow_best_coordinator(self) -> None:
        """Two coordinators can run for a while, so this keeps looking for the one that counts."""
        election, checked_at = self._election, time.monotonic()
        while True:
            await asyncio.sleep(SLOW_REDIAL_SECONDS)
            own = self._own_claim()
            seconds = recheck_seconds(own, self._settings.position.nodes)
            if not self._channel or time.monotonic() - checked_at < seconds:
                continue
            has_quorum = own.has_quorum if own else election.has_quorum
            found = await find(
                election.addresses(with_voters=not has_quorum),
                self._settings.token,
                lambda welcome: election.prefers(welcome, self._own_claim(), time.monotonic()),
            )
            checked_at = time.monotonic()
            if found:
                self._give_way_to(found)

    def _own_claim(self) -> Welcome | None:
        return server.welcome if (server := self._own.server) else None

    def _give_way_to(self, found: Found) -> None:
        server = self._own.server
        if server and not self._election.contact:
            found[0].close()
            self._pass_on(Dismissal("a newer agent has taken over node 0"))
            return
        if self._better:
            self._better[0].close()
        self._better = found
        if server:
            server.step_down()  # it hangs up once it has told its agents to stop
        elif self._channel:
            self._channel.close()

    async def _search(self) -> Found | None:
        """Returns None if this pod has to run the coordinator, or has stopped doing so."""
        election, token, own = self._election, self._settings.token, self._own
        if not own.server and self._should_host():
            own.start()
        server = own.server
        addresses = [own.address] if server else election.addresses(with_voters=True)
        search = asyncio.create_task(
            find(
                addresses,
                token,
                lambda welcome: bool(server) or election.accepts(welcome, time.monotonic()),
                self._pause,
            )
        )
        try:
            while not search.done() and own.server is server and not self._should_host():
                await asyncio.wait([search], timeout=REDIAL_SECONDS)
            return search.result() if search.done() else None
        finally:
            search.cancel()

    def _should_host(self) -> bool:
        return self._election.should_host(time.monotonic()) and not self._callbacks.is_exiting()

    def _pause(self, error: Exception | None) -> float:
        """The time until an address is dialled again. It also says now and then what is wrong."""
        now, settings = time.monotonic(), self._settings
        if error and now - self._warned_at >= WARN_EVERY_SECONDS:
            self._warned_at, where = now, f"{settings.coordinator} port {settings.port}"
            log(f"no coordinator at {where}: {str(error) or 'timed out'}")
        pause = REDIAL_SECONDS if now - self._lost_at < WARN_EVERY_SECONDS else SLOW_REDIAL_SECONDS
        return pause if error else max(pause, settings.position.nodes / REDIALS_PER_SECOND)

    async def _receive_orders(self, channel: Channel, welcome: Welcome) -> None:
        """Joins the job on this connection, and reads from it until it breaks or falls silent."""
        sent_at, election = time.monotonic(), self._election  # any first answer acknowledges this
        self._channel, self.host, self._stamp = channel, channel.peer_host, None
        self._address = channel.peer_address
        join = self._callbacks.make_join()
        election.note_welcome(welcome, sent_at)
        channel.send(join)
        if election.contact:
            channel.send(election.news())
        heartbeats = asyncio.create_task(self._send_heartbeats(channel))
        try:
            while True:
                message = await asyncio.wait_for(channel.receive(), RECONNECT_AFTER_SECONDS)
                if isinstance(message, Heartbeat):
                    sent_at, self._stamp = message.sent, message.stamp
                self._lease.renew(sent_at)
                if not self.has_lease:
                    return  # this process was frozen, and what it reads now is stale
                election.note_message(time.monotonic())
                if isinstance(message, Instruction):
                    self._pass_on(message)
                elif isinstance(message, Succession):
                    election.succession = message
                elif isinstance(message, Query):
                    self._answering = asyncio.create_task(self._send_stacks(channel))
                if isinstance(message, Order) and message.successor:
                    return
        finally:
            self._channel = None
            heartbeats.cancel()

    def _pass_on(self, instruction: Instruction) -> None:
        try:
            self._callbacks.on_instruction(instruction)
        except wire.BROKEN as error:  # which our callers would take for a broken connection
            raise RuntimeError(f"cannot follow an order: {error}") from error

    async def _send_heartbeats(self, channel: Channel) -> None:
        while True:
            channel.send(Heartbeat(time.monotonic(), self._stamp))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _send_stacks(self, channel: Channel) -> None:
        try:
            channel.send(await self._callbacks.take_stacks())
        except Exception as error:  # a question must never end a job
            log(f"cannot take the ranks' stacks: {error!r}")


def recheck_seconds(own: Welcome | None, nodes: int) -> float:
    """How often to look. `own` is the claim of this pod's coordinator, if it runs one.

    A candidate must find its rivals before the lost pod's ranks have been waited out. Any other
    coordinator must stop its ranks within a lease of being replaced.
    """
    if not own:
        return max(RECHECK_SECONDS, nodes / RECHECKS_PER_SECOND)
    return RECONNECT_AFTER_SECONDS if own.has_quorum else SLOW_REDIAL_SECONDS
