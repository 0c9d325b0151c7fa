"""Turns the agents' snapshot reports into their orders. It does no I/O."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from rankwise.coordinator.snapshots.parts import Parts
from rankwise.coordinator.snapshots.peers import copy_sources
from rankwise.coordinator.snapshots.restore import RestoreChooser, is_surely_latest
from rankwise.coordinator.snapshots.rounds import Rounds
from rankwise.coordinator.snapshots.spares import Spares
from rankwise.coordinator.snapshots.writes import Writes
from rankwise.coordinator.work import Warnings
from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.snapshots import (
    Ending,
    Gathering,
    Restore,
    Round,
    Snapshot,
    SnapshotOrder,
    SnapshotReport,
)
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.protocol.work import LatestCheckpoint, Reason, Source
from rankwise.text import name_nodes

# In a planned stop, the ranks get this share of the grace period to reach one more step. If they do
# not, as during an evaluation, the rest is for writing the snapshot that they already have.
STEP_SHARE_OF_GRACE = 1 / 3
# So long after some nodes have become ready for snapshots, the others are named in a warning.
READY_SECONDS = 120
# A restore that may need a spare's memory waits this long for one that is connected and silent.
SILENT_SPARE_SECONDS = 2 * DEFAULT_LEASE_SECONDS
# If parts of a snapshot are missing, spares get this long to connect, as to a new coordinator.
ABSENT_SPARE_SECONDS = 3.0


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
        self._parts: Parts | None = None  # if it restores from memory
        self._gatherings: dict[int, Gathering] = {}
        self._spares, self._choosing_since = Spares(self._warnings), math.inf
        self._has_moved_on = False  # no later attempt needs what this one has restored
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
        self._spares.machines = dict(machines)

    def update_spare(self, pod: int, report: SnapshotReport) -> None:
        """Takes a spare's report, which is acted on in the next `advance`."""
        if report.attempt == self._attempt:
            self._spares.update(pod, report)

    def spare_order(self, pod: int) -> SnapshotOrder | None:
        """Its `round` is a snapshot to copy. Without `uses_memory` the spare drops what it has."""
        if not self.is_active:
            return None
        if pod == self._spares.backup and (snapshot := self._snapshot_for_backup):
            node = self._reports[0].address
            return SnapshotOrder(self._attempt, round=Round(snapshot), copy_from=node)
        # A lone node's spare may have been its backup, and have the only copy by now.
        is_stale = self._has_moved_on and (len(self._machines) > 1 or not self._rounds.uses_memory)
        return SnapshotOrder(self._attempt, uses_memory=not is_stale)

    def needs_spare(self, pod: int) -> bool:
        """Whether the job may still need what is in this pod's memory."""
        if pod not in self._spares.machines:
            return True  # it may have run a node in this attempt
        if pod == self._spares.backup and (self._stop or self._ending):
            return True
        restored = self._parts.snapshot if self._parts else None
        return not self._has_moved_on and self._spares.may_hold(pod, restored)

    def stop(self, plan: PlannedStop | None) -> None:
        """The attempt is being stopped. Without a plan some rank has failed, so nothing can end."""
        if not plan or not (self._keeps_memory(plan) or self._writes.is_on):
            self._end(Ending.UNSAVED)
        elif self._stop:  # more pods may have been told to stop since
            self._stop = replace(self._stop, leaving=plan.leaving)
        else:
            self._stop, self._rounds.current = plan, None

    def end_attempt(self, verdict: Verdict | None, revised_attempt: int = 0) -> None:
        """`revised_attempt` is the first that ran the present code."""
        restore, step = self._restore or Restore(), self.step
        self._end(Ending.UNSAVED)
        if why := self.unusable:
            self._chooser.reject(restore, why)
        elif (restored := restore.snapshot) and step is not None:
            is_own = verdict and not verdict.is_node_failure and verdict.cause != Cause.SETUP
            # If the code is newer than the state, it is the likelier of the two to be at fault.
            is_own = is_own and (not revised_attempt or restored.attempt >= revised_attempt)
            calls = {report.call for report in self._reports.values()} - {None}
            is_stuck = bool(is_own) and step == restored.step and calls <= {restored.call}
            self._chooser.note_end(restored, is_stuck, self._reports, self._spares.reports)

    def advance(self, now: float) -> None:
        reports, rounds, writes = self._reports, self._rounds, self._writes
        if not reports or len(reports) < len(self._machines) or self._ending:
            return
        if not self._restore:
            self._choose_restore(now)
        if len(reports) == 1:
            self._spares.choose_backup(self._machines[0])
            copy = self._spares.latest_copy
            rounds.pace.backup_seconds = copy.copy_seconds if copy else 0.0
        rounds.collect(reports, now)
        if writes.current and writes.current.snapshot.slot is None and not self._is_written_live():
            writes.drop()
        writes.advance(reports, now)
        is_ready = rounds.are_ready(reports) and self._has_caught_up()
        self._note_if_moved_on(is_ready)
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
            self._gatherings.get(node),
            rounds.uses_memory,
            rounds.shares,
            rounds.current,
            self._reports[source].address if source is not None and rounds.copies else None,
            self._writes.current,
            self._writes.abandoned,
            self._ending,
            self._keeps_restored,
        )

    @property
    def _keeps_restored(self) -> bool:
        return self._parts is not None and not self._has_moved_on

    @property
    def _snapshot_for_backup(self) -> Snapshot | None:
        """The newest whole snapshot of this attempt, if a spare is to copy it."""
        newest, has_backup = self._rounds.newest, self._spares.backup is not None
        if has_backup and self._rounds.uses_memory and self._reports[0].address:
            return newest if newest and newest.attempt == self._attempt else None
        return None

    def _choose_restore(self, now: float) -> None:
        self._copy_from, listing = copy_sources(self._machines), self._reports[0].listing
        parts = self._chooser.from_memory(self._reports, self._spares.reports)
        if self._waits_for_spares(parts, now):
            return
        if parts and self._expected and self._expected.step > parts.snapshot.step:
            if not listing:
                return
            parts = None if self._chooser.has_newer_checkpoint(listing, parts.snapshot) else parts
        if parts:
            self._restore_from_memory(parts)
        elif not self._chooser.needs_listing(self._attempt):
            self._restore = Restore()
        elif listing:
            self._restore = self._chooser.from_volume(listing, self._expected)

    def _waits_for_spares(self, parts: Parts | None, now: float) -> bool:
        self._choosing_since = min(self._choosing_since, now)
        if is_surely_latest(parts, self._attempt, self._reports):
            return False
        waited = now - self._choosing_since
        if not self._spares.have_all_reported:
            return waited < SILENT_SPARE_SECONDS
        held = (part.snapshot for report in self._reports.values() for part in report.held)
        is_resized = any(snapshot.nodes > len(self._machines) for snapshot in held)
        return not parts and is_resized and waited < ABSENT_SPARE_SECONDS

    def _restore_from_memory(self, parts: Parts) -> None:
        restored = self._rounds.newest = self._rounds.base = parts.snapshot
        self._parts, self._gatherings = parts, parts.gatherings()
        self._restore = Restore(Source.MEMORY if parts.is_local else Source.PEER, restored)
        if self._expected and self._expected.step == restored.step:
            self._writes.note_written(restored)

    def _note_if_moved_on(self, is_ready: bool) -> None:
        """Until then, every pod keeps what it has of the restored snapshot."""
        newest, writes = self._rounds.newest, self._writes
        if self._has_moved_on or not self._restore:
            return
        if not self._parts:
            self._has_moved_on = not self._restore.problem and is_ready
        elif self._rounds.uses_memory:
            self._has_moved_on = bool(newest and newest.attempt == self._attempt)
        elif writes.is_on:
            is_written = writes.whole and writes.whole.attempt == self._attempt
            self._has_moved_on = bool(is_written or writes.has_failed_in(self._attempt))
        else:
            self._has_moved_on = is_ready
        if self._has_moved_on:
            self._gatherings = {}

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
        if self._keeps_restored and not (self._rounds.uses_memory or self._writes.current):
            self._writes.make_due()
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
        base, parts = self._rounds.base, self._parts
        if parts and base == parts.snapshot and not parts.is_in_place:
            return  # each rank writes what is in its own files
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
                self._end_once_copied(stop)

    def _end_once_copied(self, stop: PlannedStop) -> None:
        """A lone node that leaves waits for the spare's copy, unless a checkpoint has its state."""
        rounds, whole, newest = self._rounds, self._writes.whole, self._rounds.newest
        is_written = bool(newest and whole and whole.key == newest.key)
        is_in_memory = self._keeps_memory(stop) and rounds.uses_memory
        if stop.leaving and not is_written and (wanted := self._snapshot_for_backup):
            copy = self._spares.latest_copy
            if not copy or copy.number != wanted.number:
                return
            is_in_memory = copy.taken is not None
        is_saved = rounds.has_final and (is_written or is_in_memory)
        self._end(Ending.SAVED if is_saved else Ending.UNSAVED)

    def _keeps_memory(self, stop: PlannedStop) -> bool:
        """Whether the part of each node that leaves is also on a pod that stays."""
        if len(self._machines) == 1 and self._spares.machines:
            return True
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
