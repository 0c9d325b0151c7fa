"""How far training has got: steps, their rate, and the metrics that a script reports."""

import functools
import re
from dataclasses import dataclass, field

from rankwise.protocol.readings import Readings
from rankwise.protocol.timings import SlowRank, TimeSplit
from rankwise.protocol.work import WorkSample, combine_work

MAX_METRICS = 16
MAX_NOT_FINITE = 8
METRIC_NAME_BYTES = 40
_TRAINING_LOSS = r"(train(ing)?[/_. -])?(total[_ ])?loss([/_. -]train(ing)?)?([/_]step)?"


@dataclass(frozen=True)
class NotFinite:
    """A metric that is NaN or infinite, with the rank and the step at which it first was."""

    name: str
    rank: int
    step: int | None = None


@dataclass(frozen=True)
class ProgressSample:
    """The progress of a rank, a node or a whole attempt."""

    attempt: int = 0
    step: int | None = None
    is_reported: bool = False  # by the script, rather than counted
    rate: float | None = None  # steps per second
    stepping: float = 0.0  # seconds from the first step to the latest
    usual_pause: float = 0.0  # the second longest time between signs of progress
    metrics: dict[str, float] = field(default_factory=dict)
    writes: int = 0  # grows with any output
    age: float = field(default=0.0, compare=False)  # of the attempt
    work: WorkSample | None = None
    total_steps: int | None = None
    not_finite: tuple[NotFinite, ...] = ()
    # These two are a rank's or a node's own, and `combine` leaves them out.
    splits: tuple[TimeSplit, ...] = ()
    readings: Readings | None = None
    is_inferred: bool = False  # the reported step is that of `keep` or a framework
    reported: tuple[str, ...] = ()  # the metrics that come from `rankwise.report`

    JSON_KEYS = {"writes": "lines"}


@dataclass(frozen=True)
class Progress:
    """What the job's status shows."""

    step: int | None = None
    steps_per_second: float | None = None
    goodput: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    snapshot_step: int | None = None  # of the newest snapshot that every node has
    total_steps: int | None = None
    seconds_left: int | None = None
    not_finite: tuple[NotFinite, ...] = ()
    slow_ranks: tuple[SlowRank, ...] = ()  # the slowest first
    speed: float | None = None  # with slow ranks: the share of its speed that the job has left


@functools.lru_cache(1024)
def is_training_loss(name: str) -> bool:
    """Whether a metric has one of the usual names for that, such as `loss` or `Loss/train`."""
    return bool(re.fullmatch(_TRAINING_LOSS, name, re.IGNORECASE))


def priority(name: str, is_reported: bool = False) -> tuple[bool, ...]:
    """Sorts metrics: the training loss, then those from `rankwise.report`, then other losses."""
    return not is_training_loss(name), not is_reported, "loss" not in name.lower()


def combine(samples: list[ProgressSample]) -> ProgressSample:
    """One sample for several ranks or nodes.

    It has the furthest step, and prefers one that a script has reported to a framework's, and that
    to one that was counted. Where two have the same metric, a reported one wins, and otherwise the
    one that comes first in the list. A metric that is not finite on any of them has no value.
    """
    if not samples:
        return ProgressSample()
    ahead = max(samples, key=lambda one: (one.is_reported, not one.is_inferred, one.step or 0))
    metrics: dict[str, float] = {}
    reported: dict[str, float] = {}
    for sample in reversed(samples):
        metrics |= sample.metrics
        if sample.reported:
            reported |= {
                key: value for key, value in sample.metrics.items() if key in sample.reported
            }
    metrics |= reported
    not_finite = _earliest([one for sample in samples for one in sample.not_finite])
    names = sorted(metrics.keys() - {one.name for one in not_finite})
    names = sorted(sorted(names, key=lambda name: priority(name, name in reported))[:MAX_METRICS])
    return ProgressSample(
        step=ahead.step,
        is_reported=ahead.is_reported,
        rate=ahead.rate,
        stepping=max(sample.stepping for sample in samples),
        usual_pause=max(sample.usual_pause for sample in samples),
        metrics={name: metrics[name] for name in names},
        writes=sum(sample.writes for sample in samples),
        age=max(sample.age for sample in samples),
        work=combine_work(sample.work for sample in samples),
        total_steps=ahead.total_steps,
        not_finite=tuple(not_finite[:MAX_NOT_FINITE]),
        is_inferred=ahead.is_inferred,
        reported=tuple(name for name in names if name in reported),
    )


def _earliest(found: list[NotFinite]) -> list[NotFinite]:
    """For each name, where it first was not finite. The loss comes first."""
    first: dict[str, NotFinite] = {}
    for one in sorted(found, key=lambda one: (one.step is None, one.step or 0, one.rank)):
        first.setdefault(one.name, one)
    return sorted(first.values(), key=lambda one: priority(one.name))
