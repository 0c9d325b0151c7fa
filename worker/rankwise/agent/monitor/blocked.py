"""Finds the ranks that were told to stop but are blocked in NCCL, where no handler can run."""

import asyncio
import signal
import time
from collections.abc import Callable

from rankwise.agent import tasks
from rankwise.agent.monitor.probe_server import ProbedRank, ProbeServer
from rankwise.agent.process import process_tree
from rankwise.agent.process.ranks import Ranks
from rankwise.console import log
from rankwise.protocol import samples
from rankwise.text import enumerate_as

POLL_SECONDS = 0.05


class BlockedRanks:
    """Finds out whether all of a node's remaining ranks are blocked while they are being stopped.

    The monitor starts the test when it stops the ranks, and the agent reports `are_all`. The
    coordinator cuts the stop grace short only if that holds on every node, and the agent then calls
    `kill`.
    """

    def __init__(self, ranks: Ranks, probes: ProbeServer, on_change: Callable[[], None]) -> None:
        self.are_all = False  # every rank that this node has left is blocked
        self._ranks, self._probes, self._on_change = ranks, probes, on_change
        self._task: asyncio.Task[None] | None = None
        self._killed: set[int] = set()
        self._child_cpu_ticks: dict[int, int] = {}  # of each process that a rank has started
        self._children_worked_at = 0.0

    def start_testing(self) -> None:
        self._task = tasks.start(self._test())

    def kill(self) -> None:
        """Kills the blocked scripts but not their wrappers, so a shell's trap keeps its grace."""
        due = {
            probed.hello.pid: probed.hello.rank
            for probed in self._live()
            if probed.sample.is_blocked and probed.hello.pid not in self._killed
        }
        if due:
            self._killed.update(due)
            who = enumerate_as("rank", due.values())
            log(f"killing {who} now: blocked in NCCL, where no SIGTERM handler can run")
            process_tree.send(signal.SIGKILL, process_tree.ProcessTree().descendants(due))

    def _live(self) -> list[ProbedRank]:
        return [probed for probed in self._probes.probed_ranks if probed.is_connected]

    def _are_children_idle(self, live: list[ProbedRank]) -> bool:
        """Whether the ranks' children have used no CPU lately. One may be writing a checkpoint."""
        tree, now = process_tree.ProcessTree(), time.monotonic()
        children = (child for rank in live for child in list(tree.family(rank.hello.pid))[1:])
        ticks = {child.pid: process_tree.cpu_ticks(child.pid) for child in children}
        if ticks != self._child_cpu_ticks:
            self._child_cpu_ticks, self._children_worked_at = ticks, now
        return now - self._children_worked_at >= samples.BLOCKED_SECONDS

    async def _test(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._ranks.gone:
                return
            live = self._live()
            unprobed = self._ranks.running.keys() - {probed.hello.rank for probed in live}
            is_quiet = bool(live) and self._are_children_idle(live) and not unprobed
            are_all = is_quiet and all(rank.sample.is_blocked for rank in live)
            if are_all != self.are_all:
                self.are_all = are_all
                self._on_change()
            self._probes.ask(samples.TEST_BLOCKED + samples.READ_EARLY)
