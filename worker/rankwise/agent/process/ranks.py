"""One node's processes in one attempt, from their start until the last of them is gone."""

import asyncio
import math
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rankwise.agent import tasks
from rankwise.agent.process import process_tree, spawn_errors
from rankwise.agent.process.output import Output
from rankwise.agent.process.process_tree import Process, ProcessTree
from rankwise.agent.process.reaper import TAG_VARIABLE, Child, Reaper
from rankwise.agent.process.recipients import Recipients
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
    """How to start one process: a rank, a launcher or the `prepare` script."""

    label: str  # the prefix of its output lines
    command: tuple[str, ...]
    env: dict[str, str]
    folder: str | None
    rank: int | None = None  # None for a launcher, or for `prepare`
    is_shown: bool = True
    refusal_file: str | None = None  # a launcher writes here why it refused to start
    local_rank: int | None = None
    position_in_command: frozenset[str] = frozenset()  # as in $(RANK)


class Ranks:
    """Starts a set of processes, records how each exits, and stops them and all their descendants.

    The monitor has one for each attempt, and the preparation one for each run of `prepare`.
    `on_change` is called after each recorded exit, and when `is_stuck` or `gone` is set. Exits
    after `stop` are not recorded, since we caused them. `gone` is set only after `stop`, once no
    descendant is left.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        reaper: Reaper,
        on_change: Callable[[], None],
        started: Mapping[int | None, Child] | None = None,
        probed: Callable[[], Collection[int]] = tuple,
    ) -> None:
        """`started` has the released standbys by local rank, to use in place of new processes.

        `probed` returns the pids that probes have reported.
        """
        self.setup_errors: list[Verdict] = []
        self.exit_codes: dict[int | None, int] = {}  # the nonzero ones, by rank
        self.failed_at: dict[int | None, float] = {}  # when each of those came
        self._launches, self._probed = launches, probed
        self.launched: dict[int, Launch] = {}  # a launcher's ranks, by the pid that runs the script
        self._on_change = on_change
        self.finished: set[int | None] = set()  # the ranks that exited 0
        self._children: list[Child] = []
        # Standbys that are none of `_children`, but must be killed with them: those that run in
        # place of a launcher's ranks, and any that are left when a rank could not be started.
        self._other_standbys: list[Child] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._stopping: asyncio.Task[None] | None = None
        self._stop_began = self._kill_at = self._kill_by = math.inf
        self._defer_sigterm: Callable[[int], bool] = lambda _: False
        self.gone = self.is_stuck = False
        for launch in launches:
            try:
                child = (started or {}).get(launch.local_rank) or reaper.spawn(
                    launch.command, launch.env, launch.folder, Output(launch.label, launch.is_shown)
                )
            except (OSError, ValueError) as error:
                self.setup_errors.append(
                    spawn_errors.failed_to_start(launch.command[0], launch.folder, error)
                )
                self._other_standbys = list((started or {}).values())
                break
            self._children.append(child)
            self._watchers.append(tasks.start(self._record_exit(launch, child)))

    @property
    def done(self) -> bool:
        """Whether every rank exited 0 without being told to stop."""
        return len(self.finished) == len(self._launches)

    @property
    def stopping(self) -> bool:
        return self._stopping is not None

    @property
    def has_launcher(self) -> bool:
        """Whether the command starts the ranks itself, as under `launch: PerNode`."""
        return self._launches[0].rank is None

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children]

    @property
    def local_ranks(self) -> dict[int, int | None]:
        """The local rank of each process that could have a standby, by its pid."""
        launches = dict(zip(self.pids, self._launches, strict=False)) | self.launched
        return {pid: launch.local_rank for pid, launch in launches.items()}

    @property
    def refusal(self) -> Verdict | None:
        """Why a launcher has refused to start, also if the command around it is still running."""
        files = (launch.refusal_file for launch in self._launches if launch.refusal_file)
        return next((spawn_errors.refused(file) for file in files if os.path.exists(file)), None)

    @property
    def running(self) -> dict[int, int]:
        """The pid that each running rank was started with, by rank."""
        started = zip(self._launches, self._children, strict=False)
        alive = ((launch.rank, child.pid) for launch, child in started if not child.exit.done())
        return {rank: pid for rank, pid in alive if rank is not None}

    @property
    def is_draining(self) -> bool:
        """Whether a process has exited whose output is still being read, before its exit counts."""
        watched = zip(self._children, self._watchers, strict=True)
        return any(child.exit.done() and not watcher.done() for child, watcher in watched)

    @property
    def writes(self) -> int:
        """A count that grows whenever one of the processes writes any output."""
        return sum(child.output.writes for child in self._children)

    def add_launched(self, launch: Launch, process: Child | int) -> None:
        """Notes a rank that a launcher has started: its pid, or the standby in its place."""
        if isinstance(process, Child):
            self._other_standbys.append(process)
        self.launched[process.pid if isinstance(process, Child) else process] = launch

    def tail(self, rank: int | None) -> list[str]:
        """A rank's last lines of output. Behind a launcher, all ranks share the launcher's."""
        return list(output.tail) if (output := self._output_of(rank)) else []

    def last_line_at(self, rank: int | None) -> float:
        """When the last line of `tail` was written, on the monotonic clock."""
        return output.last_line_at if (output := self._output_of(rank)) else math.inf

    def _output_of(self, rank: int | None) -> Output | None:
        started = zip(self._launches, self._children, strict=False)
        return next(
            (child.output for launch, child in started if launch.rank in (rank, None)), None
        )

    def reveal(self, rank: int) -> None:
        """Shows the last lines of this rank's output, if that is hidden."""
        for launch, child in zip(self._launches, self._children, strict=False):
            if launch.rank == rank:
                child.output.reveal()

    def forward(self, number: int) -> None:
        """Sends a signal to each rank's Python script, or else to its first non-shell process."""
        recipients = Recipients(number, self._probed())
        for child in self._running():
            family = [one for one in recipients.tree.family(child.pid) if not one.is_shell]
            process_tree.send(number, recipients.at(child.pid)[0] or family[:1])

    def stop(self, grace: float, defer_sigterm: Callable[[int], bool] = lambda _: False) -> None:
        """Sends SIGTERM now and SIGKILL after `grace`. Calling again can only extend the grace.

        SIGTERM is put off for a pid for as long as `defer_sigterm` returns True for it.
        """
        self._defer_sigterm, self._kill_by = defer_sigterm, math.inf
        if self._stopping is None:
            self._stop_began = self._kill_at = time.monotonic()
            self._stopping = tasks.start(self._stop())
        self._kill_at = max(self._kill_at, self._stop_began + grace)

    def shorten_grace(self, grace: float) -> None:
        """Brings SIGKILL forward to at most `grace` from now, if a stop is under way.

        Only another call of `stop` lifts this limit.
        """
        self._kill_by = min(self._kill_by, time.monotonic() + grace)
        self._kill_at = min(self._kill_at, self._kill_by)

    def postpone_kill(self, seconds: float) -> None:
        """Puts SIGKILL off until `seconds` from now, as far as `shorten_grace` allows."""
        self._kill_at = max(self._kill_at, min(time.monotonic() + seconds, self._kill_by))

    def _running(self) -> list[Child]:
        return [child for child in self._children if not child.exit.done()]

    async def _record_exit(self, launch: Launch, child: Child) -> None:
        code = await child.exit
        if self._stopping:
            return
        if launch.refusal_file and os.path.exists(launch.refusal_file):
            self.setup_errors.append(spawn_errors.refused(launch.refusal_file))
        elif code == 0:
            self.finished.add(launch.rank)
        else:
            await child.output.drain(DRAIN_SECONDS)
            self.exit_codes[launch.rank], self.failed_at[launch.rank] = code, time.monotonic()
        self._on_change()

    async def _stop(self) -> None:
        recipients = Recipients(signal.SIGTERM, self._probed())
        await asyncio.gather(*(self._terminate(child, recipients) for child in self._running()))
        await self._drain(DRAIN_SECONDS)
        killed = time.monotonic()
        while leftovers := self._remaining_processes():
            process_tree.send(signal.SIGKILL, leftovers)
            if (lasted := time.monotonic() - killed) >= STUCK_SECONDS:
                self.is_stuck = True
                self._on_change()
            await asyncio.sleep(max(POLL_SECONDS, lasted / 100))
        await asyncio.gather(*self._watchers, self._drain(FINAL_DRAIN_SECONDS))
        self.gone = True
        self._on_change()

    async def _terminate(self, child: Child, recipients: Recipients) -> None:
        """Sends SIGTERM to one rank's script and then to its wrappers, and waits for them.

        The script's own children, such as DataLoader workers, get no signal, because its SIGTERM
        handler may need them to save a checkpoint.
        """
        scripts, wrappers = recipients.at(child.pid)
        # A wrapper may forward SIGTERM, and a second one would interrupt the script's handler. So
        # wrappers are signalled only after the script has ended. A shell, however, would start its
        # next command in between. If it traps SIGTERM, it is paused with SIGSTOP until its turn. If
        # not, it forwards nothing and can be ended right away. A Python wrapper would go on too, so
        # it is paused where that is safe.
        shells = [wrapper for wrapper in wrappers if wrapper.is_shell]
        paused = [shell for shell in shells if shell.catches(signal.SIGTERM)]
        paused += [one for one in wrappers if one.is_python and not recipients.may_be_needed(one)]
        process_tree.send(signal.SIGSTOP, paused)
        first = [shell for shell in shells if shell not in paused] + scripts
        await self._signal_and_wait(first or recipients.tree.family(child.pid))
        while scripts := recipients.below(scripts):
            await self._signal_and_wait(scripts)
        await self._signal_and_wait(wrappers, paused)

    async def _signal_and_wait(
        self, group: Iterable[Process], paused: Iterable[Process] = ()
    ) -> None:
        """Sends SIGTERM to `group`, resumes `paused`, and waits until the group or grace ends."""
        alive = unsignalled = [process for process in group if process_tree.is_alive(process.pid)]
        while True:
            due = [process for process in unsignalled if not self._defer_sigterm(process.pid)]
            unsignalled = [process for process in unsignalled if process not in due]
            process_tree.send(signal.SIGTERM, due)
            # A stopped process would only see it once the grace is over.
            process_tree.send(
                signal.SIGCONT, [process for process in due if process_tree.is_stopped(process.pid)]
            )
            process_tree.send(signal.SIGCONT, paused)
            if time.monotonic() >= self._kill_at or not any(
                process_tree.is_alive(process.pid) for process in alive
            ):
                return
            await asyncio.sleep(POLL_SECONDS)

    async def _drain(self, seconds: float) -> None:
        await asyncio.gather(*(child.output.drain(seconds) for child in self._children))

    def _remaining_processes(self) -> list[Process]:
        """Every live process that these ranks started, found by session or by an inherited tag.

        Taking all our descendants would be wrong: PID 1 also adopts what `kubectl exec` leaves.
        """
        tree, children = ProcessTree(), self._children + self._other_standbys
        sessions = {child.pid for child in children}
        tags = {f"{TAG_VARIABLE}={child.tag[TAG_VARIABLE]}" for child in children}
        return [
            process
            for top in tree.adopted()
            if top.session in sessions or not tags.isdisjoint(top.environment)
            for process in tree.family(top.pid)
        ]
