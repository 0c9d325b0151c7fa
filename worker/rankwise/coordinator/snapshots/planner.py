"""Turns the agents' snapshot reports into their orders. It does no I/O."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from rankwise.coordinator.snapshots.peers import copy_sources
from rankwise.coordinator.snapshots.restore import RestoreChooser
from rankwise.coordinator.snapshots.rounds import Rounds
from rankwise.coordinator.snapshots.writes import Writes
from rankwise.coordinator.work import Warnings
from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.snapshots import Ending, Peer, Restore, SnapshotOrder, SnapshotReport
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.protocol.work import LatestCheckpoint, Reason
from rankwise.text import name_nodes

# In a planned stop, the ranks get this share of the grace period to reach one more step. If they do
# not, as during an evaluation, the rest is for writing the snapshot that they already have.
STEP_SHARE_OF_GRACE = 1 / 3
# So long after some nodes have become ready for snapshots, the others are named in a warning.
READY_SECONDS = 120


@dataclass(frozen=True)
class PlannedStop:
    step_deadline: float
    leaving: Set[int]  # the nodes whose pods end, and take their memory with them


class SnapshotPlanner:
    """Decides what an attempt restores, when it takes snapshots, and when it writes checkpoints.

    It is idle in an attempt until some agent reports, which happens when a rank calls `keep` or
    starts a framework's training. `Coordinator` tells it when attempts begin, stop and end.
    """

    def __init__(self, config: CheckpointConfig | None, warnings: Warnings) -> None:
        config, self._warnings = config or CheckpointConfig(), warnings
        self._chooser, self._writes = RestoreChooser(config, warnings), Writes(config, warnings)
        self.begin_attempt(-1, {}, None)

    def begin_attempt(
        self, attempt: int, machines: Mapping[int, str | None], expected: LatestCheckpoint | None
    ) -> None:
        self._attempt, self._machines, self._expected = attempt, machines, expected
        self._reports: dict[int, SnapshotReport] = {}
        self._rounds = Rounds(attempt, len(machines), self._warnings)
        self._restore: Restore | None = None
        self._restore_from: dict[int, Peer] = {}
        self._copy_from: dict[int, int] = {}
        self._stop: PlannedStop | None = None
        self._ending: Ending | None = None
        self._unready_since: float | None = None

    @property
    def is_active(self) -> bool:
        return bool(self._reports)

    @property
    def is_finishing(self) -> bool:
        return self.is_active and self._stop is not None and not self._ending

    @property
    def step(self) -> int | None:
        """The furthest step that a rank has committed. Unlike a probe's sample, it never lags."""
        steps = (report.step for report in self._reports.values())
        return max((step for step in steps if step is not None), default=None)

    @property
    def snapshot_step(self) -> int | None:
        newest = self._rounds.newest
        return newest.step if newest and self._rounds.uses_memory else None

    @property
    def checkpoint(self) -> LatestCheckpoint | None:
        return self._writes.latest

    @property
    def unusable(self) -> str | None:
        """Why the attempt cannot restore what it was to, if that is not the job's own fault."""
        return next((one.unusable for one in self._reports.values() if one.unusable), None)

    def update(self, node: int, report: SnapshotReport) -> None:
        """Takes a report, which is acted on in the next `advance`."""
        if report.attempt == self._attempt:
            self._reports[node] = report

    def set_spares(self, machines: Mapping[int, str | None]) -> None:
        """The connected pods that run no node in this attempt and are not leaving, by index."""

    def update_spare(self, pod: int, report: SnapshotReport) -> None:
        """Takes a spare's report, which is acted on in the next `advance`."""

    def spare_order(self, pod: int) -> SnapshotOrder | None:
        return None

    def needs_spare(self, pod: int) -> bool:
        """Whether the job may still need what is in this pod's memory."""
        return False

    def stop(self, plan: PlannedStop | None) -> None:
        """The attempt is being stopped. Without a plan some rank has failed, so nothing can end."""
        if not plan or not (self._keeps_memory(plan) or self._writes.is_on):
            self._end(Ending.UNSAVED)
        elif self._stop:  # more pods may have been told to stop since
            self._stop = replace(self._stop, leaving=plan.leaving)
        else:
            self._stop, self._rounds.current = plan, None

    def end_attempt(self, verdict: Verdict | None) -> None:
        restore, step = self._restore or Restore(), self.step
        self._end(Ending.UNSAVED)
        if why := self.unusable:
            self._chooser.reject(restore, why)
        elif (restored := restore.snapshot) and step is not None:
            is_own = verdict and not verdict.is_node_failure and verdict.cause != Cause.SETUP
            calls = {report.call for report in self._reports.values()} - {None}
            is_stuck = bool(is_own) and step == restored.step and calls <= {restored.call}
            self._chooser.note_end(restored, is_stuck, self._reports)

    def advance(self, now: float) -> None:
        reports, rounds, writes = self._reports, self._rounds, self._writes
        if not reports or len(reports) < len(self._machines) or self._ending:
            return
        if not self._restore:
            self._choose_restore()
        rounds.collect(reports, now)
        if writes.current and writes.current.snapshot.slot is None and not self._is_written_live():
            writes.drop()
        writes.advance(reports, now)
        is_ready = rounds.are_ready(reports) and self._has_caught_up()
        if self._stop:
            self._finish(self._stop, is_ready, now)
        elif is_ready:
            self._unready_since = None
            self._order_next(now)
        else:
            self._warn_of_unready_nodes(now)

    def order(self, node: int) -> SnapshotOrder:
        rounds, source = self._rounds, self._copy_from.get(node)
        return SnapshotOrder(
            self._attempt,
            self._restore,
            self._restore_from.get(node),
            rounds.uses_memory,
            rounds.shares,
            rounds.current,
            self._reports[source].address if source is not None and rounds.copies else None,
            self._writes.current,
            self._writes.abandoned,
            self._ending,
        )

    def _choose_restore(self) -> None:
        self._copy_from, listing = copy_sources(self._machines), self._reports[0].listing
        if in_memory := self._chooser.from_memory(self._reports):
            self._restore, self._restore_from = in_memory
            restored = self._rounds.newest = self._rounds.base = self._restore.snapshot
            if restored and self._expected and self._expected.step == restored.step:
                self._writes.note_written(restored)
        elif not self._chooser.needs_listing(self._attempt):
            self._restore = Restore()
        elif listing:
            self._restore = self._chooser.from_volume(listing, self._expected)

    def _has_caught_up(self) -> bool:
        """A script that trains several times must not overwrite a later call's state."""
        restored = self._restore and self._restore.snapshot
        call = self._reports[0].call or 0
        if restored and call < restored.call:
            self._warnings.warn(
                Reason.STARTED_OVER,
                f"the script trains several times, and had reached call {restored.call + 1}; the "
                "calls before that run again from their start, and that one then resumes",
            )
        return not restored or call >= restored.call

    def _is_written_live(self) -> bool:
        """Whether the ranks are writing, or have written, the write's snapshot as they took it."""
        write, rounds = self._writes.current, self._rounds
        taken = [rounds.newest, rounds.current and rounds.current.snapshot]
        return bool(write) and any(one and write and one.key == write.snapshot.key for one in taken)

    def _order_next(self, now: float) -> None:
        if self._writes.is_due(now):
            self._write_base(now)
        is_wanted = self._rounds.uses_memory or self._writes.is_due(now)
        if is_wanted and not self._rounds.current:
            self._begin_round(False, now)

    def _begin_round(self, is_final: bool, now: float) -> None:
        write, uses_memory = self._writes.current, self._rounds.uses_memory
        pinned = write.snapshot if write and uses_memory else None
        snapshot = self._rounds.order(self._reports, pinned, is_final, now)
        if not uses_memory:
            self._writes.begin(snapshot, self._attempt, self._chooser.rejected_folders, now)

    def _write_base(self, now: float) -> None:
        base = self._rounds.base
        if base and base.call == self._reports[0].call and not self._writes.has_tried(base):
            self._writes.begin(base, self._attempt, self._chooser.rejected_folders, now)

    def _finish(self, stop: PlannedStop, is_ready: bool, now: float) -> None:
        """Takes the last snapshot of a planned stop, writes it, and then lets the ranks go."""
        rounds, writes = self._rounds, self._writes
        has_room = rounds.uses_memory or writes.is_on
        if not has_room or any(report.call is None for report in self._reports.values()):
            self._end(Ending.UNSAVED)
        elif not rounds.has_final and now < stop.step_deadline:
            if is_ready and not rounds.current and (rounds.uses_memory or not writes.current):
                self._begin_round(True, now)
        elif not writes.current:
            if not rounds.has_final:
                rounds.current = None
            if writes.is_on:
                self._write_base(now)
            if not writes.current:
                newest, whole = rounds.newest, writes.whole
                is_written = bool(newest and whole and whole.key == newest.key)
                is_kept = is_written or (self._keeps_memory(stop) and rounds.uses_memory)
                self._end(Ending.SAVED if rounds.has_final and is_kept else Ending.UNSAVED)

    def _keeps_memory(self, stop: PlannedStop) -> bool:
        """Whether the part of each node that leaves is also on one that stays."""
        copied = {source for node, source in self._copy_from.items() if node not in stop.leaving}
        return stop.leaving <= copied

    def _end(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        self._writes.drop()

    def _warn_of_unready_nodes(self, now: float) -> None:
        unready = [node for node, report in self._reports.items() if report.replicas is None]
        if len(unready) in (0, len(self._reports)) or self._unready_since is None:
            self._unready_since = now
        elif now - self._unready_since >= READY_SECONDS:
            self._warnings.warn(
                Reason.NO_SNAPSHOTS,
                f"there are no snapshots, since not all ranks of {name_nodes(unready)} commit any "
                "steps; every rank must call keep() and commit()",
            )
