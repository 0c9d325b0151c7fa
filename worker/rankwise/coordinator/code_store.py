"""Passes new code from the command line, or from a pod that has it, to the pods that lack it."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Mapping

from rankwise.coordinator.state import Coordinator
from rankwise.protocol import archives
from rankwise.protocol.channel import Channel
from rankwise.protocol.revisions import CodeArchive, CodeRequest, RevisionRequest, RevisionState

# How long a caller is kept waiting. If that was in vain, it asks again.
WAIT_SECONDS = 2.0
# Besides the newest revision's. Such an archive is uploaded before its revision is asked for.
MAX_OTHER_ARCHIVES = 2
# So that a large job's downloads leave time for its heartbeats.
MAX_DOWNLOADS = 16


class CodeStore:
    """Keeps the latest archives in memory. The server hands it the connections that are for it."""

    def __init__(self, coordinator: Coordinator, agents: Mapping[int, Channel]) -> None:
        """`agents` is the server's own, changing map of the connected agents."""
        self._coordinator, self._agents = coordinator, agents
        self._archives: dict[str, bytes] = {}  # by digest, the oldest first
        self._downloads = asyncio.Semaphore(MAX_DOWNLOADS)
        self._asked_at = -math.inf

    async def receive(self, channel: Channel, announced: CodeArchive) -> None:
        archive = await archives.receive(channel, announced)
        self._archives.pop(announced.code, None)
        self._archives[announced.code] = archive
        others = [
            code for code in self._archives if code != self._coordinator.revisions.wanted.code
        ]
        for code in others[:-MAX_OTHER_ARCHIVES]:
            del self._archives[code]
        await _until_caller_hangs_up(channel)

    async def send(self, channel: Channel, request: CodeRequest) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while request.code not in self._archives and time.monotonic() < deadline:
            self._ask_a_holder(request)
            await asyncio.sleep(0.02)
        if archive := self._archives.get(request.code):
            async with self._downloads:
                await archives.send(channel, request.code, archive)

    async def answer(self, channel: Channel, request: RevisionRequest) -> None:
        """Says how far the revision has got, as soon as an attempt has started with it."""
        coordinator, deadline = self._coordinator, time.monotonic() + WAIT_SECONDS
        while coordinator.history.revision < request.revision.number:
            if coordinator.outcome or time.monotonic() >= deadline:
                channel.send(self._obstacle())
                break
            await asyncio.sleep(0.01)
        else:
            conflicts = coordinator.revisions.conflicts()
            channel.send(RevisionState(coordinator.history.attempt, conflicts=conflicts))
        await _until_caller_hangs_up(channel)

    def _obstacle(self) -> RevisionState:
        revisions = self._coordinator.revisions
        code, problem = revisions.wanted.code, revisions.problem()
        is_missing = code is not None and code not in self._archives and not revisions.holders(code)
        message = problem or self._coordinator.report().message
        return RevisionState(None, message, is_missing, has_failed=bool(problem))

    def _ask_a_holder(self, request: CodeRequest) -> None:
        if time.monotonic() - self._asked_at < WAIT_SECONDS:
            return
        holders = self._coordinator.revisions.holders(request.code)
        if agents := [self._agents[pod] for pod in holders if pod in self._agents]:
            self._asked_at = time.monotonic()
            random.choice(agents).send(request)


async def _until_caller_hangs_up(channel: Channel) -> None:
    """If we hung up first, a port forward could drop the answer."""
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(channel.receive(), WAIT_SECONDS)
