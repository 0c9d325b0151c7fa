"""When checkpoints are written, and how each write ends."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import replace

from rankwise.coordinator.work import Warnings
from rankwise.protocol.checkpoints import name_of
from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.snapshots import Snapshot, SnapshotReport, Write
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS
from rankwise.protocol.verdict import timestamp
from rankwise.protocol.work import LatestCheckpoint, Reason

RETRY_SECONDS = 60
# A write is slow once it has taken this long, and longer than the time between two checkpoints.
SLOW_SECONDS = 2 * DEFAULT_LEASE_SECONDS


class Writes:
    """Runs one write at a time: every rank writes its files, and then rank 0 the manifest.

    It lasts as long as the coordinator, so that restarts do not put the next checkpoint off.
    """

    def __init__(self, config: CheckpointConfig, warnings: Warnings) -> None:
        self.current: Write | None = None
        self.abandoned: str | None = None
        self.latest: LatestCheckpoint | None = None
        self.whole: Snapshot | None = None  # the one that `latest` was written from
        self._config, self._warnings = config, warnings
        self._tried: Snapshot | None = None
        self._began, self._due_at = 0.0, -math.inf  # the first is due at once, to test the volume

    @property
    def is_on(self) -> bool:
        return self._config.folder is not None

    def is_due(self, now: float) -> bool:
        return self.is_on and not self.current and now >= self._due_at

    def make_due(self) -> None:
        self._due_at = -math.inf

    def has_tried(self, snapshot: Snapshot) -> bool:
        return self._tried is not None and self._tried.key == snapshot.key

    def has_failed_in(self, attempt: int) -> bool:
        return bool(self.abandoned and self._tried and self._tried.attempt == attempt)

    def note_written(self, snapshot: Snapshot) -> None:
        """For a snapshot that an earlier attempt has written already."""
        self.whole = self._tried = snapshot

    def begin(
        self, snapshot: Snapshot, attempt: int, rejected: Collection[str], now: float
    ) -> None:
        folder = os.path.join(self._config.folder or "", name_of(snapshot, attempt))
        self.current = Write(snapshot, folder, rejected=tuple(sorted(rejected)[-8:]))
        self.abandoned, self._tried, self._began = None, snapshot, now

    def drop(self) -> None:
        """Forgets a write that cannot end. The next whole checkpoint clears its files away."""
        if self.current:
            self.current = self._tried = None

    def advance(self, reports: Mapping[int, SnapshotReport], now: float) -> None:
        if not (write := self.current):
            return
        snapshot = write.snapshot
        results = {
            node: report.write
            for node, report in reports.items()
            if report.write and report.write.key == snapshot.key
        }
        if problem := next((result.problem for result in results.values() if result.problem), None):
            self._fail(write, problem, now)
        elif 0 in results and results[0].is_whole:
            self.latest = LatestCheckpoint(reports[0].attempt, snapshot.step, timestamp())
            self.current, self.whole = None, snapshot
            self._due_at = self._began + self._config.every_seconds
        elif any(report.call != snapshot.call for report in reports.values()):
            self.drop()
        elif len(results) == len(reports) and not write.has_all_parts:
            self.current = replace(write, has_all_parts=True)
        elif now - self._began > (limit := max(SLOW_SECONDS, self._config.every_seconds)):
            self._warnings.warn(
                Reason.CHECKPOINT_SLOW,
                f"writing a checkpoint to {self._config.folder} takes more than {limit:g} s, so "
                "there are fewer than everySeconds asks for; a planned stop may not finish its own",
            )

    def _fail(self, write: Write, problem: str, now: float) -> None:
        self.current, self.abandoned = None, write.folder
        self._due_at = now + min(self._config.every_seconds, RETRY_SECONDS)
        self._warnings.warn(
            Reason.CHECKPOINT_FAILED,
            f"cannot write a checkpoint to {self._config.folder}: {problem}; training goes on, "
            "and earlier checkpoints are untouched",
        )
