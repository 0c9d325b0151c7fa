"""Chooses what an attempt goes on from: a snapshot, a checkpoint, or nothing."""

from collections.abc import Iterable, Mapping, Sequence

from rankwise.coordinator.snapshots.parts import Parts, find_parts
from rankwise.coordinator.work import Warnings
from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.snapshots import Listing, Restore, Snapshot, SnapshotReport
from rankwise.protocol.work import LatestCheckpoint, Reason, Source

# After so many attempts in a row have failed at the step that they restored, it is given up.
FAILURES_BEFORE_ROLLBACK = 2


class RestoreChooser:
    """Remembers across attempts which snapshots and checkpoints must not be restored again."""

    def __init__(self, config: CheckpointConfig, warnings: Warnings) -> None:
        self.rejected_folders: set[str] = set()
        self._config, self._warnings = config, warnings
        self._rejected: set[Snapshot] = set()
        self._failures = 0

    def from_memory(
        self, reports: Mapping[int, SnapshotReport], spares: Sequence[SnapshotReport] = ()
    ) -> Parts | None:
        """The newest snapshot of which enough is left, in the memory of the nodes and spares."""
        held = _held([*reports.values(), *spares]) - self._rejected
        newest_first = sorted(held, key=lambda one: one.key, reverse=True)
        found = (find_parts(snapshot, reports, spares) for snapshot in newest_first)
        return next((parts for parts in found if parts.is_usable), None)

    def has_newer_checkpoint(self, listing: Listing, snapshot: Snapshot) -> bool:
        """A spare's memory may be older than the volume."""
        usable = (one for one in listing.own if one.folder not in self.rejected_folders)
        return any(one.snapshot.key > snapshot.key for one in usable)

    def needs_listing(self, attempt: int) -> bool:
        """A job's first attempt has no checkpoints of its own, so it need not wait for a volume."""
        return bool(self._config.start_from or (self._config.folder and attempt > 0))

    def from_volume(self, listing: Listing, expected: LatestCheckpoint | None) -> Restore:
        """`expected` is the newest checkpoint that the job is known to have written."""
        config = self._config
        if listing.problem:
            is_needed = expected or config.start_from
            problem = f"cannot look for checkpoints: {listing.problem}"
            return Restore(problem=problem if is_needed else None)
        found = listing.own or listing.given
        usable = next((one for one in found if one.folder not in self.rejected_folders), None)
        if listing.skipped:
            self._warnings.warn(Reason.CHECKPOINT_SKIPPED, "; ".join(listing.skipped))
        elif expected and not any(one.snapshot.step >= expected.step for one in listing.own):
            message = f"the checkpoint of step {expected.step} is no longer in {config.folder}"
            self._warnings.warn(Reason.CHECKPOINT_SKIPPED, message)
        if usable:
            return Restore(Source.CHECKPOINT, usable.snapshot, usable.folder)
        why = "".join(f" ({text})" for text in listing.skipped[:1])
        if listing.own or (listing.skipped and expected):
            remedy = "move what is there away if the job is to start over"
            return Restore(problem=f"no checkpoint in {config.folder} can be used{why}; {remedy}")
        if config.start_from:
            return Restore(
                problem=f"checkpoint.from is {config.start_from}, which has no usable checkpoint"
                f"{why}; give an earlier job's status.checkpoint.path, on a volume of this job"
            )
        return Restore()

    def reject(self, restore: Restore, why: str) -> None:
        """For a snapshot or a checkpoint that has turned out to be damaged or out of reach."""
        if restore.folder:
            self.rejected_folders.add(restore.folder)
        elif restore.snapshot:
            self._rejected.add(restore.snapshot)
        self._warnings.warn(Reason.CHECKPOINT_SKIPPED, f"{why}; going back to an earlier state")

    def note_end(
        self,
        restored: Snapshot | None,
        is_stuck: bool,
        reports: Mapping[int, SnapshotReport],
        spares: Sequence[SnapshotReport] = (),
    ) -> None:
        """`is_stuck` says that the attempt failed by itself before it got past `restored`."""
        self._failures = self._failures + 1 if restored and is_stuck else 0
        listing = reports[0].listing if 0 in reports else None
        if not restored or not listing or self._failures < FAILURES_BEFORE_ROLLBACK:
            return
        own = [one for one in listing.own if one.folder not in self.rejected_folders]
        limit = restored.call, restored.step
        earlier = [one for one in own if (one.snapshot.call, one.snapshot.step) < limit]
        if earlier:
            self._failures = 0
            self.rejected_folders |= {one.folder for one in own if one not in earlier}
            self._rejected |= _held([*reports.values(), *spares])
            self._warnings.warn(
                Reason.ROLLED_BACK,
                f"{FAILURES_BEFORE_ROLLBACK} attempts in a row failed without getting past step "
                f"{restored.step}, so the next one goes back to {earlier[0].folder}",
            )


def is_surely_latest(
    parts: Parts | None, attempt: int, reports: Mapping[int, SnapshotReport]
) -> bool:
    """Whether `parts`, or the lack of any, is the best that there is, whatever spares may hold."""
    formers = [report.former for report in reports.values() if report.former]
    if not parts:
        had_none = any(former.folder or not former.snapshot for former in formers)
        return attempt == 0 or (had_none and not _held(reports.values()))
    is_latest = parts.snapshot.attempt == attempt - 1
    return not parts.lost and (is_latest or any(one.snapshot == parts.snapshot for one in formers))


def _held(reports: Iterable[SnapshotReport]) -> set[Snapshot]:
    return {part.snapshot for report in reports for part in report.held}
