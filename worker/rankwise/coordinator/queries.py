"""Answers `rankwise status` and `rankwise stacks`. Nothing here affects the job."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from rankwise.coordinator import announcements
from rankwise.coordinator.state import Coordinator
from rankwise.protocol.channel import Channel
from rankwise.protocol.progress import Progress
from rankwise.protocol.queries import (
    GATHERING_SECONDS,
    MAX_SERIES,
    STEP_RATE,
    EndOfAnswer,
    Query,
    Stack,
    Stacks,
    Trend,
    averaged,
    grouped,
)

# These limits keep each part of an answer within the size of one message.
MAX_POINTS, MAX_RANKS = 120, 4096


class TrendRecorder:
    """The step rate and the metrics since the first step, for the charts of `rankwise status`.

    When it is full, it drops every other point and records half as often from then on.
    """

    def __init__(self) -> None:
        self._points: list[dict[str, float]] = []
        self._interval, self._recorded_at = 1.0, 0.0

    def record(self, progress: Progress | None, now: float) -> None:
        if not progress or (self._points and now - self._recorded_at < self._interval):
            return
        if len(self._points) == MAX_POINTS:
            self._points, self._interval = self._points[::2], 2 * self._interval
        rate = {} if progress.steps_per_second is None else {STEP_RATE: progress.steps_per_second}
        self._points.append(rate | progress.metrics)
        self._recorded_at = now

    def trend(self) -> Trend:
        return self._trend(list, digits=6)

    def brief(self) -> Trend:
        """No more than a chart can show."""
        return self._trend(averaged, digits=4)

    def _trend(self, reduce: Callable[[list[float]], list[float]], digits: int) -> Trend:
        """A series for each of the latest names. One stays after its metric has turned NaN."""
        names = dict.fromkeys(name for point in reversed(self._points) for name in point)
        series = {}
        for name in list(names)[:MAX_SERIES]:
            values = reduce([point[name] for point in self._points if name in point])
            series[name] = tuple(_rounded(value, digits) for value in values)
        return Trend(len(self._points) * self._interval, series)


def _rounded(value: float, digits: int) -> float:
    """The very largest values would round up to infinity, which no message may hold."""
    rounded = float(f"{value:.{digits}g}")
    return rounded if math.isfinite(rounded) else value


class QueryHandler:
    """Answers one query on each connection. For stacks it asks all agents, one query at a time."""

    def __init__(self, coordinator: Coordinator, agents: Mapping[int, Channel]) -> None:
        """`agents` is the server's own, changing map of the connected agents."""
        self.trends = TrendRecorder()
        self._coordinator, self._agents = coordinator, agents
        self._gathering = asyncio.Lock()
        self._awaited_nodes: set[int] = set()
        self._stacks: list[Stack] = []

    async def answer(self, channel: Channel, query: Query) -> None:
        if query.wants_stacks:
            for stack in await self._gather_stacks():
                for start in range(0, len(stack.ranks), MAX_RANKS):
                    channel.send(replace(stack, ranks=stack.ranks[start : start + MAX_RANKS]))
        else:
            channel.send(self.trends.trend())
            for pod in sorted({*range(self._coordinator.pods.roster.pods), *self._agents}):
                channel.send(announcements.view(self._coordinator, pod))
                await asyncio.sleep(0)  # so that a large job's agents are not kept waiting
        channel.send(EndOfAnswer())
        # The caller hangs up first. If we did, a port forward could drop the end of the answer.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(channel.receive(), GATHERING_SECONDS)

    def receive_stacks(self, node: int, answer: Stacks) -> None:
        if node in self._awaited_nodes:
            self._awaited_nodes.remove(node)
            self._stacks += answer.stacks

    async def _gather_stacks(self) -> list[Stack]:
        async with self._gathering:
            self._awaited_nodes = set(self._agents)
            for agent in self._agents.values():
                agent.send(Query(wants_stacks=True))
            loop = asyncio.get_running_loop()
            deadline = loop.time() + GATHERING_SECONDS
            while self._awaited_nodes and loop.time() < deadline:
                await asyncio.sleep(0.02)
            stacks, self._stacks, self._awaited_nodes = self._stacks, [], set()
            return grouped(stacks)
