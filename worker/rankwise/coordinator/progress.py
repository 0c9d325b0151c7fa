"""A job's progress, from its nodes' samples."""

import math
from dataclasses import replace

from rankwise.protocol.history import History
from rankwise.protocol.progress import Progress, ProgressSample, combine


class ProgressTracker:
    def __init__(self) -> None:
        self._samples: dict[int, ProgressSample] = {}  # of the latest attempt
        self._since = math.inf  # the start of the time that the history does not have yet
        self._is_booked = False
        self.first_step: float | None = None  # when, in the latest attempt

    @property
    def has_stepped(self) -> bool:
        return self.first_step is not None

    @property
    def sample(self) -> ProgressSample:
        return combine([sample for _, sample in sorted(self._samples.items())])

    def begin(self, now: float) -> None:
        self._samples, self._since, self._is_booked = {}, min(self._since, now), False
        self.first_step = None

    def hear(self, node: int, sample: ProgressSample, now: float) -> None:
        if not self._is_booked:
            self._samples[node] = sample
            if sample.step is not None and not self.has_stepped:
                self.first_step = now
            self._since = min(self._since, now - sample.age)  # from before this coordinator's time

    def book(self, history: History, now: float) -> History:
        """The history, with the time of the attempt that has just ended."""
        history = self._so_far(history, now)
        self._since, self._is_booked = now, True
        return history

    def progress(self, history: History, now: float, is_stepping: bool) -> Progress | None:
        sample, history = self.sample, self._so_far(history, now)
        has_stepped = sample.step is not None or history.stepping_seconds > 0
        if not has_stepped:
            return Progress(metrics=sample.metrics) if sample.metrics else None
        share = history.stepping_seconds / max(history.running_seconds, 1e-3)
        rate = sample.rate and (float(f"{sample.rate:.3g}") if is_stepping else 0.0)
        return Progress(sample.step, rate, round(min(share, 1), 3), sample.metrics)

    def _so_far(self, history: History, now: float) -> History:
        stepping = 0 if self._is_booked else self.sample.stepping
        return replace(
            history,
            running_seconds=round(history.running_seconds + max(now - self._since, 0), 2),
            stepping_seconds=round(history.stepping_seconds + stepping, 2),
        )
