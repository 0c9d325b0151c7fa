"""Answers the command line. Nothing here has a bearing on the job."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace

from rankwise.coordinator.state import Coordinator
from rankwise.protocol.channel import Channel
from rankwise.protocol.progress import Progress
from rankwise.protocol.queries import (
    GATHERING_SECONDS,
    STEP_RATE,
    EndOfAnswer,
    Query,
    Stack,
    Stacks,
    Trend,
    grouped,
)

# With these, each answer fits in a message.
MAX_POINTS, MAX_RANKS = 120, 4096


class TrendRecorder:
    """Progress since the first step. When it is full, it keeps every other point."""

    def __init__(self) -> None:
        self._points: list[dict[str, float]] = []
        self._interval, self._noted = 1.0, -math.inf

    def note(self, progress: Progress | None, now: float) -> None:
        if not progress or now - self._noted < self._interval:
            return
        if len(self._points) == MAX_POINTS:
            self._points, self._interval = self._points[::2], 2 * self._interval
        rate = {} if progress.steps_per_second is None else {STEP_RATE: progress.steps_per_second}
        self._points.append(rate | progress.metrics)
        self._noted = now

    def trend(self) -> Trend:
        series = {
            name: tuple(float(f"{it[name]:.6g}") for it in self._points if name in it)
            for name in (self._points[-1] if self._points else ())
        }
        return Trend(len(self._points) * self._interval, series)


class QueryHandler:
    def __init__(self, coordinator: Coordinator, agents: Mapping[int, Channel]) -> None:
        self.chronicle = TrendRecorder()
        self._coordinator, self._agents = coordinator, agents
        self._turn = asyncio.Lock()
        self._awaited: set[int] = set()
        self._heard: list[Stack] = []

    async def answer(self, channel: Channel, query: Query) -> None:
        if query.wants_stacks:
            for stack in await self._gather():
                for start in range(0, len(stack.ranks), MAX_RANKS):
                    channel.send(replace(stack, ranks=stack.ranks[start : start + MAX_RANKS]))
        else:
            channel.send(self.chronicle.trend())
            for node in range(self._coordinator.nodes):
                channel.send(self._coordinator.view(node, node in self._agents))
                await asyncio.sleep(0)  # the agents come first
        channel.send(EndOfAnswer())
        # A port forward may drop what it has not passed on when either end hangs up.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(channel.receive(), GATHERING_SECONDS)

    def hear(self, node: int, answer: Stacks) -> None:
        if node in self._awaited:
            self._awaited.remove(node)
            self._heard += answer.stacks

    async def _gather(self) -> list[Stack]:
        async with self._turn:
            self._awaited = set(self._agents)
            for agent in self._agents.values():
                agent.send(Query(wants_stacks=True))
            loop = asyncio.get_running_loop()
            deadline = loop.time() + GATHERING_SECONDS
            while self._awaited and loop.time() < deadline:
                await asyncio.sleep(0.02)
            heard, self._heard, self._awaited = self._heard, [], set()
            return grouped(heard)
