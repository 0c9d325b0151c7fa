"""A job's step, rate, metrics and goodput, from the progress samples of its nodes."""

from collections.abc import Mapping
from dataclasses import replace

from rankwise.protocol.history import History
from rankwise.protocol.progress import Progress, ProgressSample, combine

_MAX_SECONDS_LEFT = 10**9  # a larger total only stands for "no end"


class ProgressTracker:
    """Holds each node's latest sample of the latest attempt, and the time not yet in the history.

    Goodput is the time spent on steps that were not lost, divided by all the time since the first
    attempt began. The history has the sums up to the end of the last attempt, and this class adds
    the rest.
    """

    def __init__(self) -> None:
        self.first_step_at: float | None = None  # in the latest attempt
        self._samples: dict[int, ProgressSample] = {}
        self._uncounted_since: float | None = None
        self._has_attempt_ended = False  # so the history has its stepping time

    @property
    def has_stepped(self) -> bool:
        return self.first_step_at is not None

    @property
    def is_saving(self) -> bool:
        return any(sample.work and sample.work.is_saving for sample in self._samples.values())

    @property
    def combined(self) -> ProgressSample:
        return combine([sample for _, sample in sorted(self._samples.items())])

    @property
    def samples(self) -> Mapping[int, ProgressSample]:
        """Each node's latest."""
        return self._samples

    def begin_attempt(self, now: float) -> None:
        self._samples, self._has_attempt_ended, self.first_step_at = {}, False, None
        self._count_from(now)

    def update(self, node: int, sample: ProgressSample, now: float) -> None:
        if not self._has_attempt_ended:
            self._samples[node] = sample
            if sample.step is not None and not self.has_stepped:
                self.first_step_at = now
            self._count_from(now - sample.age)  # an earlier coordinator may have started it

    def end_attempt(self, history: History, now: float) -> History:
        """Returns the history with this attempt's time added."""
        history = self._with_uncounted_time(history, now)
        self._uncounted_since, self._has_attempt_ended = now, True
        return history

    def progress(self, history: History, now: float, is_stepping: bool) -> Progress | None:
        """What status shows. The rate is 0 unless `is_stepping`."""
        sample, history = self.combined, self._with_uncounted_time(history, now)
        if sample.step is None and history.stepping_seconds <= 0:
            has_any = sample.metrics or sample.not_finite
            return (
                Progress(metrics=sample.metrics, not_finite=sample.not_finite) if has_any else None
            )
        kept_seconds = max(history.stepping_seconds - history.work.lost_seconds, 0)
        goodput = kept_seconds / max(history.running_seconds, 1e-3)
        rate = sample.rate and (float(f"{sample.rate:.3g}") if is_stepping else 0.0)
        return Progress(
            sample.step,
            rate,
            round(min(goodput, 1), 3),
            sample.metrics,
            total_steps=sample.total_steps,
            seconds_left=_seconds_left(sample) if rate and not self._has_attempt_ended else None,
            not_finite=sample.not_finite,
        )

    def _count_from(self, moment: float) -> None:
        if self._uncounted_since is None or moment < self._uncounted_since:
            self._uncounted_since = moment

    def _with_uncounted_time(self, history: History, now: float) -> History:
        running = 0 if self._uncounted_since is None else max(now - self._uncounted_since, 0)
        stepping = 0 if self._has_attempt_ended else self.combined.stepping
        return replace(
            history,
            running_seconds=round(history.running_seconds + running, 2),
            stepping_seconds=round(history.stepping_seconds + stepping, 2),
        )


def _seconds_left(sample: ProgressSample) -> int | None:
    """At the recent rate, and to two digits, since it is no more exact than that."""
    if not sample.rate or sample.step is None or (sample.total_steps or 0) <= sample.step:
        return None
    seconds = ((sample.total_steps or 0) - sample.step) / sample.rate
    return round(float(f"{seconds:.2g}")) if 0 < seconds < _MAX_SECONDS_LEFT else None
