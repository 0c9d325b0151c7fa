"""How far training has got: steps, their rate, and the metrics that a script reports."""

from dataclasses import dataclass, field

MAX_METRICS = 16
METRIC_NAME_BYTES = 40


@dataclass(frozen=True)
class ProgressSample:
    """The progress of a rank, a node or a whole attempt."""

    attempt: int = 0
    step: int | None = None
    is_reported: bool = False  # by the script, rather than counted
    rate: float | None = None  # steps per second
    stepping: float = 0.0  # seconds from the first step to the latest
    usual_pause: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    lines: int = 0  # of output
    age: float = field(default=0.0, compare=False)  # of the attempt


@dataclass(frozen=True)
class Progress:
    step: int | None = None
    steps_per_second: float | None = None
    goodput: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)


def combine(samples: list[ProgressSample]) -> ProgressSample:
    """The furthest step, a reported one first. Of two values for a metric, the earlier wins."""
    ahead = max(samples, key=lambda it: (it.is_reported, it.step or 0), default=None)
    metrics = {name: value for it in reversed(samples) for name, value in it.metrics.items()}
    if not ahead:
        return ProgressSample()
    return ProgressSample(
        step=ahead.step,
        is_reported=ahead.is_reported,
        rate=ahead.rate,
        stepping=max(it.stepping for it in samples),
        usual_pause=max(it.usual_pause for it in samples),
        metrics=dict(sorted(metrics.items())[:MAX_METRICS]),
        lines=sum(it.lines for it in samples),
        age=max(it.age for it in samples),
    )
