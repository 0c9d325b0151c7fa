"""What a job has saved, what it has resumed from, and how much of its work it has lost.

A step here is counted from the start of training, and not from the start of an attempt.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from rankwise.protocol.codec import Word
from rankwise.protocol.verdict import timestamp

WARNING_BYTES = 600
MAX_WARNINGS = 16
# A script's path is abridged to this, so that it fits in a termination message.
PATH_BYTES = 120


class Source(Word):
    """Where an attempt got its training state from."""

    MEMORY = "Memory"  # each node's own snapshot
    PEER = "Peer"  # the same, but some node took its share from another pod's memory
    CHECKPOINT = "Checkpoint"  # one that Rankwise wrote
    SCRIPT = "Script"  # a file that the script itself had saved
    NOTHING = "Nothing"


class Reason(Word):
    """The kinds of warning. docs/checkpoints.md explains each."""

    STARTED_OVER = "StartedOver"
    STEPS_LOST = "StepsLost"
    NOTHING_TO_RESUME = "NothingToResume"
    EPHEMERAL_SAVE = "EphemeralSave"
    UNPROTECTED_SAVE = "UnprotectedSave"
    SAVE_MOVED_ASIDE = "SaveMovedAside"
    NO_SNAPSHOTS = "NoSnapshots"
    NO_PEER_COPY = "NoPeerCopy"
    NOT_RESUMABLE = "NotResumable"
    CHECKPOINT_FAILED = "CheckpointFailed"
    CHECKPOINT_SLOW = "CheckpointSlow"
    CHECKPOINT_SKIPPED = "CheckpointSkipped"
    ROLLED_BACK = "RolledBack"
    DIVERGED = "Diverged"
    STATE_RESIZED = "StateResized"
    FILES_NOT_KEPT = "FilesNotKept"
    OUTPUT_FAILED = "OutputFailed"


@dataclass(frozen=True)
class JobWarning:
    """Something that puts the job's work at risk, or has cost some, with what to do about it.

    `reason` is a plain string, so that a reader accepts a reason that is newer than it.
    """

    reason: str
    message: str
    time: str = field(default_factory=timestamp)


@dataclass(frozen=True)
class ScriptSave:
    """The latest save that the script itself has completed after a training step."""

    attempt: int
    step: int
    path: str  # for messages only, since it may be abridged
    time: float  # the file's modification time, so by the volume's clock
    first_time: float  # the same for the job's first save: any older file is not this job's
    is_ephemeral: bool = False  # it is in a folder that dies with the pod


@dataclass(frozen=True)
class SaveSettings:
    """What the agent tells the code that watches a script's saves, anew for each attempt."""

    attempt: int = 0
    protects: bool = True  # `failurePolicy.protectCheckpoints`; without it, saves are only seen
    is_in_pod: bool = False
    earlier: ScriptSave | None = None  # of an earlier attempt
    run_id: str = ""  # tells this job's unfinished saves from another's
    scratch: str | None = None  # a folder that all attempts in this pod share


@dataclass(frozen=True)
class Resumption:
    """Where an attempt got its state from, and the step of that state if it is known."""

    source: str
    step: int | None = None


@dataclass(frozen=True)
class WorkSample:
    """What a rank, a node or a whole attempt has done about its work."""

    step: int | None = None
    # The step from which this attempt began, as far as the script's first report shows it.
    reported_start: int | None = None
    is_committed: bool = False  # the step is that of `keep` or of a framework, so it has snapshots
    is_saving: bool = False  # the script itself is, right now
    saved: ScriptSave | None = None
    resumed: Resumption | None = None
    warnings: tuple[JobWarning, ...] = ()


@dataclass(frozen=True)
class Reached:
    """How far the latest attempt that may have taken steps had got when it ended."""

    attempt: int
    step: int | None  # None if that was lost with its nodes
    step_seconds: float = 0.0


@dataclass(frozen=True)
class LatestCheckpoint:
    """The newest whole checkpoint that Rankwise has written for the job."""

    attempt: int
    step: int
    time: str


@dataclass(frozen=True)
class Work:
    """The part of a job's history that is about its work. Each field only ever moves forward."""

    reached: Reached | None = None
    lost_seconds: float = 0.0  # spent on steps that had to be taken again
    script_save: ScriptSave | None = None
    checkpoint: LatestCheckpoint | None = None
    revised_attempt: int = 0  # the first that ran the present revision

    def merge(self, other: "Work") -> "Work":
        """The newer value of each field."""
        if self == other:
            return self
        reached = filter(None, [self.reached, other.reached])
        checkpoints = filter(None, [self.checkpoint, other.checkpoint])
        return Work(
            max(reached, key=lambda one: (one.attempt, one.step or 0), default=None),
            max(self.lost_seconds, other.lost_seconds),
            latest_save([self.script_save, other.script_save]),
            max(checkpoints, key=lambda one: (one.attempt, one.time, one.step), default=None),
            max(self.revised_attempt, other.revised_attempt),
        )


def latest_save(saves: Iterable[ScriptSave | None]) -> ScriptSave | None:
    """The newest of these saves, with the earliest `first_time` of them all."""
    known = [save for save in saves if save]
    if not known:
        return None
    last = max(known, key=lambda save: (save.attempt, save.time))
    first_time = min(save.first_time for save in known)
    return ScriptSave(last.attempt, last.step, last.path, last.time, first_time, last.is_ephemeral)


def _furthest_save(saves: list[ScriptSave]) -> ScriptSave | None:
    """Of the ranks' saves. A rank that cannot tell which step it resumed from counts from 0."""
    if not saves:
        return None
    furthest = max(saves, key=lambda save: (save.step, save.time))
    return replace(furthest, first_time=min(save.first_time for save in saves))


def combine_work(samples: Iterable[WorkSample | None]) -> WorkSample | None:
    """One sample for several ranks or nodes. Of the warnings with one reason, the first is kept."""
    known = [sample for sample in samples if sample]
    if not known:
        return None
    starts = (sample.reported_start for sample in known)
    resumptions = (sample.resumed for sample in known if sample.resumed)
    warnings = {one.reason: one for sample in reversed(known) for one in sample.warnings}
    return WorkSample(
        step=max((sample.step for sample in known if sample.step is not None), default=None),
        reported_start=min((step for step in starts if step is not None), default=None),
        is_committed=any(sample.is_committed for sample in known),
        is_saving=any(sample.is_saving for sample in known),
        saved=_furthest_save([sample.saved for sample in known if sample.saved]),
        resumed=max(resumptions, key=lambda one: one.step or 0, default=None),
        warnings=tuple(warnings.values())[:MAX_WARNINGS],
    )
