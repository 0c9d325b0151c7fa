"""One node's processes in one attempt, from their start until the last of them is gone."""

import asyncio
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rankwise.agent.process import process_tree, spawn_errors
from rankwise.agent.process.output import Output
from rankwise.agent.process.process_tree import Process, ProcessTree
from rankwise.agent.process.reaper import MARK, Child, Reaper
from rankwise.protocol.verdict import Verdict

POLL_SECONDS = 0.01
# Long enough to read what a process wrote as it exited, without holding up a restart.
DRAIN_SECONDS = 0.1
# Once nothing can write any more, only a slow log reader can make draining last.
FINAL_DRAIN_SECONDS = 10.0
# A process that outlives SIGKILL by this long is stuck in the kernel, most often in a driver.
STUCK_SECONDS = 60.0


@dataclass(frozen=True)
class Launch:
    label: str  # in front of its output
    command: tuple[str, ...]
    env: dict[str, str]
    folder: str | None
    rank: int | None = None  # None for a launcher, or for `prepare`
    is_shown: bool = True
    refusal_file: str | None = None


class Ranks:
    def __init__(
        self,
        launches: Sequence[Launch],
        reaper: Reaper,
        on_change: Callable[[], None],
        started: Mapping[int | None, Child] | None = None,
    ) -> None:
        """`started` has the ranks that are running already, having been standbys."""
        self.setup_errors: list[Verdict] = []
        self.exit_codes: dict[int | None, int] = {}  # by rank, those other than 0 before any stop
        self._launches = launches
        self._on_change = on_change
        self.finished: set[int | None] = set()  # those that exited 0
        self._children: list[Child] = []
        self._strays: list[Child] = []  # that come after one that could not be started
        self._watchers: list[asyncio.Task[None]] = []
        self._stopping: asyncio.Task[None] | None = None
        self._stop_began = self._kill_at = math.inf
        self._spare: Callable[[int], bool] = lambda _: False
        self.gone = self.is_stuck = False
        for launch in launches:
            try:
                child = (started or {}).get(launch.rank) or reaper.spawn(
                    launch.command, launch.env, launch.folder, Output(launch.label, launch.is_shown)
                )
            except (OSError, ValueError) as error:
                self.setup_errors.append(
                    spawn_errors.failed_to_start(launch.command[0], launch.folder, error)
                )
                self._strays = list((started or {}).values())
                break
            self._children.append(child)
            self._watchers.append(asyncio.create_task(self._watch(launch, child)))

    @property
    def done(self) -> bool:
        """Whether every rank exited 0 without being told to stop."""
        return len(self.finished) == len(self._launches)

    @property
    def stopping(self) -> bool:
        return self._stopping is not None

    @property
    def has_launcher(self) -> bool:
        return self._launches[0].rank is None

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children]

    @property
    def running(self) -> dict[int, int]:
        """The pid that each rank was started with."""
        started = zip(self._launches, self._children, strict=False)
        alive = ((launch.rank, child.pid) for launch, child in started if not child.exit.done())
        return {rank: pid for rank, pid in alive if rank is not None}

    @property
    def is_draining(self) -> bool:
        """Whether an exit has yet to be recorded."""
        watched = zip(self._children, self._watchers, strict=True)
        return any(child.exit.done() and not watcher.done() for child, watcher in watched)

    @property
    def lines(self) -> int:
        return sum(child.output.lines for child in self._children)

    def tail(self, rank: int | None) -> list[str]:
        """Behind a launcher, ranks share their output."""
        for launch, child in zip(self._launches, self._children, strict=False):
            if launch.rank in (rank, None):
                return list(child.output.tail)
        return []

    def reveal(self, rank: int) -> None:
        for launch, child in zip(self._launches, self._children, strict=False):
            if launch.rank == rank:
                child.output.reveal()

    def forward(self, number: int) -> None:
        tree = ProcessTree()
        for child in self._running():
            family = [process for process in tree.family(child.pid) if not process.is_shell]
            process_tree.send(number, tree.scripts(child.pid)[0] or family[:1])

    def stop(self, grace: float, spare: Callable[[int], bool] = lambda _: False) -> None:
        """SIGTERM now and SIGKILL after `grace`. Calling again can only extend the grace.

        A pid gets no SIGTERM for as long as `spare` says so.
        """
        self._spare = spare
        if self._stopping is None:
            self._stop_began = self._kill_at = time.monotonic()
            self._stopping = asyncio.create_task(self._stop())
        self._kill_at = max(self._kill_at, self._stop_began + grace)

    def shorten_grace(self, grace: float) -> None:
        """Leaves ranks that are being stopped no more than this."""
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _running(self) -> list[Child]:
        return [child for child in self._children if not child.exit.done()]

    async def _watch(self, launch: Launch, child: Child) -> None:
        code = await child.exit
        if self._stopping:
            return
        if launch.refusal_file and os.path.exists(launch.refusal_file):
            self.setup_errors.append(spawn_errors.refused(launch.refusal_file))
        elif code == 0:
            self.finished.add(launch.rank)
        else:
            await child.output.drain(DRAIN_SECONDS)
            self.exit_codes[launch.rank] = code
        self._on_change()

    async def _stop(self) -> None:
        tree = ProcessTree()
        await asyncio.gather(*(self._terminate(child, tree) for child in self._running()))
        await self._drain(DRAIN_SECONDS)
        killed = time.monotonic()
        while leftovers := self._everything():
            process_tree.send(signal.SIGKILL, leftovers)
            if (lasted := time.monotonic() - killed) >= STUCK_SECONDS:
                self.is_stuck = True
                self._on_change()
            await asyncio.sleep(max(POLL_SECONDS, lasted / 100))
        await asyncio.gather(*self._watchers, self._drain(FINAL_DRAIN_SECONDS))
        self.gone = True
        self._on_change()

    async def _terminate(self, child: Child, tree: ProcessTree) -> None:
        """Spares a script's helpers, such as DataLoader workers: its save handler needs them."""
        scripts, wrappers = tree.scripts(child.pid)
        # A wrapper may forward the signal, and a second one would interrupt the handler, so its
        # turn comes after the script's. But a shell would meanwhile go on to its next command:
        # one with a trap is held until then, and one without, which forwards nothing, is ended.
        shells = [wrapper for wrapper in wrappers if wrapper.is_shell]
        held = [shell for shell in shells if shell.catches(signal.SIGTERM)]
        process_tree.send(signal.SIGSTOP, held)
        first = [shell for shell in shells if shell not in held] + scripts
        await self._ask_to_stop(first or tree.family(child.pid))
        await self._ask_to_stop(wrappers, held)

    async def _ask_to_stop(self, group: Iterable[Process], held: Iterable[Process] = ()) -> None:
        alive = unasked = [it for it in group if process_tree.is_alive(it.pid)]
        while True:
            due = [it for it in unasked if not self._spare(it.pid)]
            unasked = [it for it in unasked if it not in due]
            process_tree.send(signal.SIGTERM, due)
            # A stopped process would only see it once the grace is over.
            process_tree.send(signal.SIGCONT, [it for it in due if process_tree.is_stopped(it.pid)])
            process_tree.send(signal.SIGCONT, held)
            if time.monotonic() >= self._kill_at or not any(
                process_tree.is_alive(it.pid) for it in alive
            ):
                return
            await asyncio.sleep(POLL_SECONDS)

    async def _drain(self, seconds: float) -> None:
        await asyncio.gather(*(child.output.drain(seconds) for child in self._children))

    def _everything(self) -> list[Process]:
        """Not simply all descendants: PID 1 also adopts what `kubectl exec` left running."""
        tree, children = ProcessTree(), self._children + self._strays
        sessions, marks = (
            {it.pid for it in children},
            {f"{MARK}={it.marking[MARK]}" for it in children},
        )
        return [
            process
            for top in tree.adopted()
            if top.session in sessions or not marks.isdisjoint(top.environment)
            for process in tree.family(top.pid)
        ]
