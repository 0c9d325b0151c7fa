"""What spares do for snapshots: they hold parts from earlier attempts, and a lone node's copy."""

from collections.abc import Mapping

from rankwise.coordinator.work import Warnings
from rankwise.protocol.snapshots import RoundResult, Snapshot, SnapshotReport
from rankwise.protocol.work import Reason

# A single copy may fail for no lasting reason, as when the node has overwritten its slot meanwhile.
FAILED_COPIES_BEFORE_WARNING = 3


class Spares:
    """One attempt's spares, by pod index. They come and go."""

    def __init__(self, warnings: Warnings) -> None:
        self.machines: Mapping[int, str | None] = {}
        self.backup: int | None = None  # the one that copies the snapshots of a job with one node
        self._reports: dict[int, SnapshotReport] = {}
        self._warnings, self._failed_copies = warnings, 0

    @property
    def reports(self) -> list[SnapshotReport]:
        return [report for pod, report in sorted(self._reports.items()) if pod in self.machines]

    @property
    def have_all_reported(self) -> bool:
        return self.machines.keys() <= self._reports.keys()

    @property
    def latest_copy(self) -> RoundResult | None:
        """What has come of the backup's latest try."""
        report = None if self.backup is None else self._reports.get(self.backup)
        return report.round if report else None

    def update(self, pod: int, report: SnapshotReport) -> None:
        former = self.latest_copy
        self._reports[pod] = report
        if (result := self.latest_copy) and result != former:
            self._failed_copies = self._failed_copies + 1 if result.copy_problem else 0
            if self._failed_copies == FAILED_COPIES_BEFORE_WARNING:
                message = f"{result.copy_problem}; until that works, a lost node loses steps"
                self._warnings.warn(Reason.NO_PEER_COPY, message)

    def choose_backup(self, machine: str | None) -> None:
        """Keeps the one that it has, unless only another is on a different machine than this."""

        def preference(pod: int) -> tuple[bool, bool, int]:
            return self.machines[pod] == machine, pod != self.backup, pod

        self.backup = min(self.machines, key=preference, default=None)

    def may_hold(self, pod: int, snapshot: Snapshot | None) -> bool:
        """Whether the pod may have a part of this snapshot. None stands for any."""
        if not (report := self._reports.get(pod)):
            return True
        return any(snapshot in (None, part.snapshot) for part in report.held)
