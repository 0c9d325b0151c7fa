"""Keeps a standby for each of a node's ranks, whenever that is safe."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rankwise.agent.monitor.monitor import Monitor
from rankwise.agent.process.ranks import Launch
from rankwise.agent.process.reaper import Child, Reaper
from rankwise.agent.standby import interpreter
from rankwise.agent.standby.records import ImportRecords
from rankwise.agent.standby.standby import StandbyProcess
from rankwise.console import log
from rankwise.machine.memory import MemoryGauge, private_memory
from rankwise.protocol.standby import ARGUMENTS, SharedImports, StandbyOrder, StandbyReport

POLL_SECONDS = 0.2
# Free memory at the job's peak must be this many times the standbys' size.
HEADROOM = 2
_MIB = 2**20


@dataclass(frozen=True)
class NextAttempt:
    """What the agent knows so far about its pod's next attempt."""

    launches: Sequence[Launch] = ()  # empty if there will be no next attempt, or no warm one
    cold_reason: str = "the node has only just become ready"  # why `launches` is empty
    monitor: Monitor | None = None  # of the attempt that is running
    undecided: frozenset[str] = frozenset()  # the position variables that may not stay as they are


class StandbyPool:
    """Starts, replaces and ends one pod's standbys, and hands them over when an attempt starts.

    The agent runs `run` for its whole life, and calls `release` at the start of each attempt. Under
    a launcher it calls `begin_attempt`, and each standby waits until its rank is started. There
    is at most one waiting standby for each local rank. The pool remembers across attempts what each
    imported, and which modules proved unsafe to import early. Standbys are ended if they could make
    the running ranks run out of memory. A pod that has never run a rank adopts another pod's import
    records.
    """

    def __init__(
        self,
        name: str,
        reaper: Reaper,
        next_attempt: Callable[[], NextAttempt],
        on_change: Callable[[], None],
    ) -> None:
        self._were_ready = False  # all standbys, when the latest attempt began
        self._cold_since: set[int | None] = set()  # the local ranks that then ran cold after all
        self.name = name  # what log lines call this pod; the agent keeps it up to date
        self._reaper = reaper
        self._next_attempt, self._on_change = next_attempt, on_change
        self._waiting: dict[int | None, StandbyProcess] = {}
        # Referenced only so that their asyncio tasks are not garbage-collected.
        self._released: dict[int | None, StandbyProcess] = {}
        self._records = ImportRecords(self._on_adopted)
        self._unsafe_modules: set[str] = set()
        # Until the next attempt: those that may be unsafe only while the position is not known.
        self._unsafe_for_now: set[str] = set()
        self._is_warm = False
        # By command: why it cannot have a standby, or None if it can.
        self._command_problems: dict[tuple[str, ...], str | None] = {}
        self._cold_reason = NextAttempt.cold_reason
        self._standby_has_died = False  # if so, no more are started until the next attempt
        self._lacks_memory = False  # for standbys from adopted records
        self._memory, self._least_free = MemoryGauge(), math.inf
        self._logged: set[str] = set()

    @property
    def started_warm(self) -> bool:
        """Whether all ranks of the latest attempt did."""
        return self._were_ready and not self._cold_since

    @property
    def is_warm(self) -> bool:
        """Whether waiting would not make this pod's next start any warmer."""
        return self._is_warm

    def shared_imports(self) -> SharedImports | None:
        """What this node's ranks have imported, or None until all have said so."""
        return self._records.share()

    def adopt(self, shared: SharedImports) -> None:
        """Takes another node's import records, unless this pod's own ranks have made some."""
        self._records.offer(shared)

    @property
    def memory_bytes(self) -> int:
        return sum(private_memory(standby.child.pid) for standby in self._waiting.values())

    def make_way(self) -> None:
        """Ends the standbys for good while ranks run, since snapshots need their memory."""
        self._least_free = 0
        self._end_all()

    async def run(self) -> None:
        """Keeps the standbys in step with the next attempt, until it is cancelled."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            launches = self._next_attempt().launches
            if launches and (command := launches[0].command) not in self._command_problems:
                self._command_problems[command] = await interpreter.reason_against_standby(
                    launches[0], self._reaper
                )
            else:
                self._reconcile(next_attempt := self._next_attempt())
                self._records.update(launches)
                if self._is_warm != self._has_all_it_will_get(next_attempt):
                    self._is_warm = not self._is_warm
                    self._on_change()

    def release(self, launches: Sequence[Launch], is_restart: bool) -> dict[int | None, Child]:
        """Turns the standbys that match `launches` into ranks, even those that are still loading.

        Returns their processes by local rank. The caller starts the other ranks cold.
        """
        self.begin_attempt(launches, is_restart)
        released = self._released = self._waiting
        self._waiting = {}
        for launch in launches:
            if launch.local_rank in released:
                released[launch.local_rank].release(launch)
        return {local_rank: standby.child for local_rank, standby in released.items()}

    def begin_attempt(self, launches: Sequence[Launch], is_restart: bool) -> None:
        """Notes whether standbys are ready for all of `launches`, and if not, logs why."""
        self._drop_unusable(launches)
        self._standby_has_died = self._lacks_memory = self._is_warm = False
        self._unsafe_for_now.clear()
        ready = [one for one in self._waiting.values() if one.is_loaded and one.has_import_record]
        self._were_ready, self._cold_since = len(ready) == len(launches) > 0, set()
        if is_restart and not self.started_warm:
            log(f"{self.name} starts cold: {self._cold_reason}")
        self._cold_reason = "its ranks had not been stepping steadily"

    def release_in_place_of(self, launch: Launch, streams: Sequence[int]) -> StandbyProcess | None:
        """Releases the standby for a rank that a launcher has just started, if it is the same.

        If not, the standby goes on waiting: this may be a helper program that precedes the script.
        """
        if not (standby := self._waiting.get(launch.local_rank)):
            return None
        if difference := standby.difference_from(launch):
            self.note_cold_start(launch, f"starts cold: its {difference} has changed")
            return None
        standby.release(launch, streams)
        self._released[launch.local_rank] = self._waiting.pop(launch.local_rank)
        self._cold_since.discard(launch.local_rank)
        self._on_change()
        return standby

    def note_cold_start(self, launch: Launch, text: str) -> None:
        """For a rank that turns out to start cold, after the attempt has begun."""
        log(f"{launch.label} {text}")
        self._cold_since.add(launch.local_rank)
        self._on_change()

    def _reconcile(self, next_attempt: NextAttempt) -> None:
        """Starts the missing standbys. While no ranks run, all load at once and at full speed."""
        launches, monitor = next_attempt.launches, next_attempt.monitor
        self._drop_unusable(launches, next_attempt.undecided)
        if not launches:
            self._cold_reason = next_attempt.cold_reason
        elif problem := self._command_problems[launches[0].command]:
            self._cold_reason = problem
        elif not monitor:
            self._reconcile_without_ranks(next_attempt)
        else:
            self._reconcile_beside_ranks(monitor, next_attempt)

    def _reconcile_without_ranks(self, next_attempt: NextAttempt) -> None:
        if self._records.by_local_rank and not self._records.are_own and not self._lacks_memory:
            size, free = self._size_and_free_memory()
            if free < HEADROOM * size:
                self._lacks_memory = True
                self._end_all()
                self._cold_reason = _memory_shortage(size, f"only {free // _MIB} MiB are")
                self._log_once(f"has no standbys: {self._cold_reason}", once_for="memory")
        for standby in self._waiting.values():
            standby.stop_throttling()
        for launch in () if self._lacks_memory else next_attempt.launches:
            self._start(launch, next_attempt.undecided, is_throttled=False)

    def _reconcile_beside_ranks(self, monitor: Monitor, next_attempt: NextAttempt) -> None:
        """Starts at most one more standby, if memory allows and the others have loaded."""
        records, launches = monitor.import_records(), next_attempt.launches
        self._records.add_own(records, are_all=len(records) == len(launches))
        size, free = self._size_and_free_memory()
        self._least_free = min(self._least_free, free)
        if self._least_free < HEADROOM * size:
            self._end_all()
            self._cold_reason = _memory_shortage(
                size, f"at the job's peak only {max(self._least_free, 0) // _MIB:.0f} MiB were"
            )
            self._log_once(f"has no standbys: {self._cold_reason}", once_for="memory")
        elif len(records) == len(launches) and all(
            standby.is_loaded for standby in self._waiting.values()
        ):
            missing = [launch for launch in launches if launch.local_rank not in self._waiting]
            if missing and not monitor.ranks.stopping:
                self._start(missing[0], next_attempt.undecided, is_throttled=True)

    def _size_and_free_memory(self) -> tuple[int, int]:
        """What all standbys take once they have loaded, and what would be free without them."""
        sizes = {
            local_rank: private_memory(standby.child.pid)
            for local_rank, standby in self._waiting.items()
        }
        size = sum(
            max(sizes.get(local_rank, 0), record.memory_bytes)
            for local_rank, record in self._records.by_local_rank.items()
        )
        return size, self._memory.free() + sum(sizes.values())

    def _has_all_it_will_get(self, next_attempt: NextAttempt) -> bool:
        if not (launches := next_attempt.launches):
            return next_attempt.cold_reason != NextAttempt.cold_reason
        is_hopeless = self._standby_has_died or self._lacks_memory
        if is_hopeless or self._command_problems.get(launches[0].command):
            return True
        loaded = [standby for standby in self._waiting.values() if standby.is_loaded]
        return len(loaded) == len(launches) and not self._records.expects_more

    def _on_adopted(self, problem: str | None) -> None:
        if problem:
            self._cold_reason = f"it cannot use another node's import record: {problem}"
            self._log_once(f"has standbys that stop early: {self._cold_reason}")
        else:
            self._standby_has_died = False
            self._end_all()

    def _start(self, launch: Launch, undecided: frozenset[str], is_throttled: bool) -> None:
        if launch.local_rank in self._waiting or self._standby_has_died:
            return
        if is_throttled and not self._records.have_sources:
            self._cold_reason = "its standbys were still loading"
            return
        order = StandbyOrder(
            self._records.by_local_rank.get(launch.local_rank),
            tuple(self._unsafe_modules | self._unsafe_for_now),
            is_throttled,
            tuple(_with_arguments(undecided, launch)),
            watches_arguments=bool(launch.position_in_command),
            sources=self._records.sources(launch.local_rank),
        )
        try:
            self._waiting[launch.local_rank] = StandbyProcess(
                launch, order, self._reaper, self._handle_report
            )
        except OSError as error:
            self._standby_has_died = True
            self._cold_reason = f"a standby could not be started: {error}"
        is_ahead = is_throttled or not self._records.are_own
        if order.import_record and is_ahead and not self._standby_has_died:
            self._cold_reason = "its standbys were still loading"
            if order.import_record.stop_reason:
                self._log_once(f"has standbys that stop early: {order.import_record.stop_reason}")

    def _handle_report(self, standby: StandbyProcess, report: StandbyReport) -> None:
        """Handles a standby's report that it has loaded, or that it cannot start warm."""
        if module := report.unsafe_module:
            if standby.is_position_known or (standby.is_released and not standby.has_moved):
                self._unsafe_modules.add(module)
            elif not standby.is_released:
                self._unsafe_for_now.add(module)
        if report.is_record_outdated:
            self._records.forget(standby.launch.local_rank, standby.import_record)
        if report.pause_reason:
            self._log_once(f"has standbys that stop early: {report.pause_reason}")
        if report.skipped:
            what = f"{report.skipped} and other new libraries"
            self._log_once(f"has standbys that leave out {what}: it may start CUDA on import")
        if not report.cold_reason:
            loaded = [
                other
                for other in self._waiting.values()
                if other.is_loaded and other.has_import_record
            ]
            if standby in loaded and len(loaded) == len(self._records.by_local_rank):
                log(f"{self.name} is ready for a warm restart")
        elif standby.is_released:
            self.note_cold_start(standby.launch, f"starts over, cold: {report.cold_reason}")
        else:
            self._log_once(f"has standbys that stop early: {report.cold_reason}")
            self._waiting.pop(standby.launch.local_rank).end()
            self._standby_has_died |= not report.unsafe_module

    def _drop_unusable(
        self, launches: Sequence[Launch], undecided: frozenset[str] = frozenset()
    ) -> None:
        """Ends the standbys that have died, or that cannot or may not become one of `launches`."""
        wanted = {launch.local_rank: launch for launch in launches}
        for local_rank, standby in list(self._waiting.items()):
            if standby.child.exit.done():
                self._standby_has_died, self._cold_reason = True, "a standby had died"
            elif local_rank not in wanted:
                self._cold_reason = "its standbys were started for another command"
            elif obstacle := standby.obstacle_to(wanted[local_rank]):
                self._cold_reason = obstacle
            elif standby.position_reads & _with_arguments(undecided, standby.launch):
                self._cold_reason = "its standbys were still loading"
            else:
                continue
            self._waiting.pop(local_rank).end()

    def _end_all(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].end()

    def _log_once(self, text: str, once_for: str | None = None) -> None:
        """Logs a text once, or only the first text with the key `once_for`."""
        if (topic := once_for or text) not in self._logged:
            self._logged.add(topic)
            log(f"{self.name} {text}")


def _with_arguments(undecided: frozenset[str], launch: Launch) -> frozenset[str]:
    """A command's arguments are undecided if any variable in them is."""
    return undecided | {ARGUMENTS} if undecided & launch.position_in_command else undecided


def _memory_shortage(size: int, but: str) -> str:
    return f"standbys take {size // _MIB} MiB and need twice that to be free, but {but}"
