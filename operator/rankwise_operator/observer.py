"""Finds a job's coordinator, and follows its report."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from rankwise.protocol import channel as wire
from rankwise.protocol.discovery import Address, Found, find
from rankwise.protocol.messages import Heartbeat, Observe, Report, Suspension, Welcome
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS
from rankwise.protocol.voters import Contact

MIN_REDIAL_SECONDS, MAX_REDIAL_SECONDS = 0.1, 5.0
# How often to look for a better coordinator, while the one that it follows has no quorum.
RECHECK_SECONDS = 1.0
# Any pod says where its coordinator is, so only this many are asked beside the voters.
MAX_DIALLED = 4
# A pause after each message, so that a flood from one job cannot take all the operator's time.
PAUSE_SECONDS = 0.02


class Choice:
    """Which of a job's coordinators the operator may follow. It does no I/O."""

    def __init__(self, contacts: Sequence[Contact], lease: float, now: float) -> None:
        self.contacts = contacts  # the pods that may run it, with the likeliest first
        self.followed: Welcome | None = None
        self._lease, self._voters = lease, set[int]()
        # An earlier operator may have been in touch with a coordinator until this one started.
        self._heard_at = now

    @property
    def silence_seconds(self) -> float:
        """When to hang up, which is before the other pods of a silent coordinator turn unready."""
        return self._lease + 1

    @property
    def addresses(self) -> list[Address]:
        voters = [contact for contact in self.contacts if contact.pod in self._voters]
        return [contact.address for contact in (*self.contacts[:MAX_DIALLED], *voters)]

    def address_of(self, pod: Welcome | Contact) -> Address | None:
        """As Kubernetes has it. A job must not be able to have the operator dial anything else."""
        pair = pod.pod, pod.incarnation
        known = (one for one in self.contacts if (one.pod, one.incarnation) == pair)
        return next((contact.address for contact in known), None)

    def is_allowed(self, pod: Welcome | Contact) -> bool:
        return self.address_of(pod) is not None

    def accepts(self, welcome: Welcome, now: float) -> bool:
        """A candidate's word can get its rival replaced, so it counts only a lease after that's.

        The rival then knows that it is out of touch with the operator, and stops its ranks.
        """
        rival = None if welcome.term or welcome.has_former_ended else welcome.former
        is_free = not rival or not self.is_allowed(rival) or now - self._heard_at >= self._lease
        return self.is_allowed(welcome) and is_free

    def prefers(self, welcome: Welcome, now: float) -> bool:
        current = self.followed
        is_better = current and not welcome.is_from(current) and welcome.claim > current.claim
        return bool(is_better) and self.accepts(welcome, now)

    def note(self, report: Report | None, now: float) -> None:
        """For each message from the coordinator that it follows."""
        if report and self.followed:
            self._voters = {contact.pod for contact in report.voters[: 4 * MAX_DIALLED]}
            term = self.followed.term or int(report.has_quorum)
            self.followed = replace(self.followed, has_quorum=report.has_quorum, term=term)
        if self.followed and self.followed.term:
            self._heard_at = now


class Observer:
    """Keeps a connection to a job's coordinator, and holds its latest report.

    It dials in the background from its creation until `close`, and again whenever the connection
    breaks. It calls `on_change` for each report, when the connection is lost, and when the first
    dial fails. `has_tried` is false until that first dial has had a result. The operator and local
    mode both use it, and call `follow` whenever the job's running pods have changed.
    """

    def __init__(
        self,
        contacts: Sequence[Contact],
        token: str,
        on_change: Callable[[], None],
        lease: float = DEFAULT_LEASE_SECONDS,
    ) -> None:
        self.report: Report | None = None  # the last one heard
        self.is_connected = self.has_tried = False
        self._token, self._on_change, self._lease = token, on_change, lease
        self._choice = Choice(contacts, lease, time.monotonic())
        self._channel: wire.Channel | None = None
        self._better: Found | None = None
        self._stamp: float | None = None
        self._has_news = asyncio.Event()
        self._task = asyncio.create_task(self._keep_following())

    @property
    def pod(self) -> int | None:
        """The index of the pod whose coordinator it is connected to."""
        followed = self._choice.followed
        return followed.pod if followed and self.is_connected else None

    def follow(self, contacts: Sequence[Contact]) -> None:
        """`contacts` are the pods that may run the coordinator, with the likeliest first."""
        choice = self._choice
        is_new, choice.contacts = contacts[:1] != choice.contacts[:1], contacts
        is_lost = choice.followed and not choice.is_allowed(choice.followed)
        if self._channel and self.is_connected and is_lost and contacts:
            self.is_connected = False
            self._channel.close()
        if is_new and contacts and not self.is_connected:
            self.has_tried = False
            self._has_news.set()

    def close(self) -> None:
        self._task.cancel()

    def announce_suspension(self) -> None:
        """Keeps the pods' logs from calling the stop a disruption. Status does not depend on it."""
        if self._channel:
            self._channel.send(Suspension())

    async def _keep_following(self) -> None:
        delay, choice = MIN_REDIAL_SECONDS, self._choice
        while not self._task.cancelling():
            self._has_news.clear()
            found, self._better = self._better or await self._find(choice.accepts), None
            if found:
                with contextlib.closing(found[0]), contextlib.suppress(*wire.BROKEN):
                    await self._listen(*found)
            if self._better or self._has_news.is_set():
                continue
            if self.is_connected or not self.has_tried:
                self.is_connected, self.has_tried, delay = False, True, MIN_REDIAL_SECONDS
                self._on_change()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), delay)
            delay = min(delay * 1.5, MAX_REDIAL_SECONDS)

    async def _find(self, is_wanted: Callable[[Welcome, float], bool]) -> Found | None:
        return await find(
            self._choice.addresses,
            self._token,
            lambda welcome: is_wanted(welcome, time.monotonic()),
            resolve=self._choice.address_of,
        )

    async def _listen(self, channel: wire.Channel, welcome: Welcome) -> None:
        """Takes reports until the connection breaks or falls silent."""
        channel.send(Observe())
        choice, self._channel, self._stamp = self._choice, channel, None
        helpers = [*map(asyncio.create_task, (self._send_heartbeats(channel), self._recheck()))]
        is_first = True
        try:
            while not self._task.cancelling():
                async with asyncio.timeout(choice.silence_seconds):
                    message = await channel.receive()
                if is_first:  # only now, so that `pod` and `report` belong together
                    choice.followed, is_first = welcome, False
                choice.note(message if isinstance(message, Report) else None, time.monotonic())
                if isinstance(message, Report) and choice.is_allowed(welcome):
                    self.report, self.is_connected, self.has_tried = message, True, True
                    self._on_change()
                elif isinstance(message, Report):  # the last words of a pod that has ended
                    self.report = message
                    self._on_change()
                elif isinstance(message, Heartbeat):
                    self._stamp = message.stamp
                await asyncio.sleep(PAUSE_SECONDS)
        finally:
            self._channel = None
            for task in helpers:
                task.cancel()

    async def _send_heartbeats(self, channel: wire.Channel) -> None:
        """They tell a coordinator that it has not been replaced, as it must hear once a lease."""
        while True:
            channel.send(Heartbeat(0, self._stamp))
            await asyncio.sleep(self._lease / 5)

    async def _recheck(self) -> None:
        while not self._better:
            await asyncio.sleep(RECHECK_SECONDS)
            if self.report and not self.report.has_quorum:
                self._better = await self._find(self._choice.prefers)
        if self._channel:
            self._channel.close()
