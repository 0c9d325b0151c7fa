"""How far training has got: steps, their rate, and the metrics that a script reports."""

from dataclasses import dataclass, field

from rankwise.protocol.readings import Readings
from rankwise.protocol.timings import SlowRank, TimeSplit
from rankwise.protocol.work import WorkSample, combine_work

MAX_METRICS = 16
METRIC_NAME_BYTES = 40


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


def combine(samples: list[ProgressSample]) -> ProgressSample:
    """One sample for several ranks or nodes.

    It has the furthest step, and prefers one that a script has reported to one that was counted.
    Where two have the same metric, the one that comes first in the list wins.
    """
    ahead = max(samples, key=lambda sample: (sample.is_reported, sample.step or 0), default=None)
    metrics = {
        name: value for sample in reversed(samples) for name, value in sample.metrics.items()
    }
    if not ahead:
        return ProgressSample()
    return ProgressSample(
        step=ahead.step,
        is_reported=ahead.is_reported,
        rate=ahead.rate,
        stepping=max(sample.stepping for sample in samples),
        usual_pause=max(sample.usual_pause for sample in samples),
        metrics=dict(sorted(metrics.items())[:MAX_METRICS]),
        writes=sum(sample.writes for sample in samples),
        age=max(sample.age for sample in samples),
        work=combine_work(sample.work for sample in samples),
    )
