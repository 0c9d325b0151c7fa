"""One attempt's snapshots: which step is next, into which slot, and when each is whole."""

import math
from collections.abc import Mapping

from rankwise.coordinator.snapshots.pace import Pace
from rankwise.coordinator.work import Warnings
from rankwise.protocol.snapshots import Round, RoundResult, Snapshot, SnapshotReport
from rankwise.protocol.work import Reason

# After a copy has failed, snapshots go without copies for this long, since each try holds them up.
COPY_RETRY_SECONDS = 60


class Rounds:
    """Orders one snapshot at a time, and never into the slot of the one to fall back on.

    So whenever the attempt ends, there is a snapshot that every node has, with its copies.
    """

    def __init__(self, attempt: int, nodes: int, warnings: Warnings) -> None:
        self.current: Round | None = None  # the latest ordered; a final one stays once it is whole
        self.newest: Snapshot | None = None  # that has been whole
        self.base: Snapshot | None = None  # the newest whole one that no round overwrites
        self.shares = self.uses_memory = self.copies = True
        self._attempt, self._nodes, self._warnings = attempt, nodes, warnings
        self.pace, self._ordered = Pace(nodes), 0
        self._copy_failed_at = -math.inf

    @property
    def has_final(self) -> bool:
        """Whether the last snapshot before a planned stop is whole."""
        current, newest = self.current, self.newest
        return bool(current and newest and current.is_final and current.snapshot.key == newest.key)

    def collect(self, reports: Mapping[int, SnapshotReport], now: float) -> None:
        """Ends the round once every node has taken its snapshot, or as soon as one cannot."""
        if not (current := self.current) or self.has_final:
            return
        snapshot = current.snapshot
        results = [
            report.round
            for report in reports.values()
            if report.round and report.round.number == snapshot.number
        ]
        if any(report.call != snapshot.call for report in reports.values()):
            self.current = None
        elif not all(result.taken for result in results):
            self.current = None
            self.shares &= not any(result.are_unlike for result in results)
            self.pace.note_missed()
        elif len(results) == len(reports):
            self._complete(current, results, now)

    def are_ready(self, reports: Mapping[int, SnapshotReport]) -> bool:
        """Whether all ranks can take a snapshot. If not all can share or have room, none does."""
        for node, report in reports.items():
            if report.no_room and self.uses_memory:
                self.uses_memory, self.base, self.current = False, None, None
                self._warnings.warn(Reason.NO_SNAPSHOTS, f"node {node} {report.no_room}")
        if any(report.replicas is None for report in reports.values()):
            return False
        if len({(report.call, report.label) for report in reports.values()}) > 1:
            return False
        digests = {digest for report in reports.values() for digest in report.replicas or ()}
        self.shares &= len(digests) == 1
        return self.shares or digests == {""}

    def order(
        self,
        reports: Mapping[int, SnapshotReport],
        pinned: Snapshot | None,
        is_final: bool,
        now: float,
    ) -> Snapshot:
        """Begins a round. `pinned` is being written to a checkpoint, so its slot must stay."""
        call, label = reports[0].call or 0, reports[0].label
        self.base = pinned or self.base
        slot = None if not self.uses_memory else 1 if self.base and self.base.slot == 0 else 0
        newest = self.newest
        is_paced = slot is not None and not is_final and newest and newest.call == call
        current = max(report.step or 0 for report in reports.values())
        step = self.pace.next_step(newest.step if newest and is_paced else None, current)
        self._ordered += 1
        self.copies = slot is not None and now - self._copy_failed_at >= COPY_RETRY_SECONDS
        snapshot = Snapshot(self._attempt, self._ordered, step, slot, call, label, "", self._nodes)
        self.current = Round(snapshot, is_final)
        return snapshot

    def _complete(self, current: Round, results: list[RoundResult], now: float) -> None:
        taken, self.current = {result.taken for result in results}, None
        if len(taken) > 1:  # the ranks' replicated tensors differ in their shapes after all
            self.shares = False
            return
        self.newest = taken.pop()
        self.current = current if current.is_final else None
        if current.snapshot.slot is not None:
            self.base = self.newest
            self.pace.note_taken(results)
        if problem := next((one.copy_problem for one in results if one.copy_problem), None):
            self._copy_failed_at = now
            message = f"{problem}; until that works again, a lost node loses its snapshots"
            self._warnings.warn(Reason.NO_PEER_COPY, message)
