"""Sums up a rank's latest timed steps, so that a few unusual ones make no difference."""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from rankwise.protocol.timings import TimeSplit

MIN_STEPS, MAX_STEPS = 8, 24
# A longer run of steps is kept too, for what varies too much to show in so few.
MAX_LOADS, MIN_HISTORY, MAX_HISTORY = 128, 48, 256
# Long steps would take minutes to fill the window, so beyond this many, old ones are dropped.
ENOUGH_STEPS, OLD_SECONDS = 12, 10.0


class StepTimes(NamedTuple):
    """One timed step, in seconds."""

    work: float
    loader: float
    peers: float
    starved: float = 0.0  # the time in which it had no CPU
    is_on_gpu: bool = False  # if not, all of `starved` is part of `work` and `loader`
    batches: int = 0
    role: int = 0

    @property
    def net_work(self) -> float:
        """Without the time in which the rank had no CPU, where that is known to be part of it."""
        return self.work - (0 if self.is_on_gpu else self.starved)


class Window:
    """A rank's latest timed steps. The script's thread adds them, and the probe's reads them."""

    def __init__(self) -> None:
        self._recent: collections.deque[tuple[float, StepTimes | None]] = collections.deque(
            maxlen=MAX_STEPS
        )
        self._steps: tuple[StepTimes, ...] = ()
        self._history: tuple[StepTimes, ...] = ()
        self._added = 0

    def add(self, times: StepTimes | None, now: float) -> None:
        """None stands for a step that could not be timed truly."""
        recent = self._recent
        recent.append((now, times))
        while len(recent) > ENOUGH_STEPS and now - recent[0][0] > OLD_SECONDS:
            recent.popleft()
        if times:
            self._history = (*self._history[1 - MAX_HISTORY :], times)
        self._steps = tuple(step for _, step in recent if step)
        self._added += 1

    def split(self, rank: int) -> TimeSplit | None:
        """None until there are enough steps."""
        if len(steps := self._steps) < MIN_STEPS:
            return None
        usual_batches = _median(step.batches for step in steps)
        # A step that has loaded more batches than usual has had an evaluation in it.
        steps = tuple(step for step in steps if step.batches <= usual_batches)
        if len(steps) < MIN_STEPS:
            return None
        # The more steps there are, the more of the extreme ones can be left out. With these
        # numbers, the ranges of two equal ranks fail to overlap less than once in 10,000 times.
        outliers = len(steps) // 4 - 2
        work = sorted(step.net_work for step in steps)
        loader = sorted(step.loader for step in steps)
        history = [step for step in self._history if step.batches <= usual_batches]
        least_median, median, most_median = _median_and_range(
            [step.net_work + step.loader for step in history]
        )
        # A slow loader with several workers keeps only every so many steps waiting. That shows
        # only in the mean, which needs more steps to be sure.
        mean, margin = _mean_and_margin([step.loader for step in history[-MAX_LOADS:]])
        least_loader = max(loader[outliers], mean - margin)
        most_loader = max(loader[-1 - outliers], mean + margin)
        return TimeSplit(
            rank,
            work=_rounded(_median(step.work for step in steps)),
            loader=_rounded(_mean_without_longest(loader)),
            peers=_rounded(_mean_without_longest(sorted(step.peers for step in steps))),
            starved=_rounded(_median(step.starved for step in steps)),
            least=_rounded(work[outliers] + least_loader),
            most=_rounded(work[-1 - outliers] + most_loader),
            is_on_gpu=steps[-1].is_on_gpu,
            role=steps[-1].role,
            timed_steps=self._added,
            median=_rounded(median),
            least_median=_rounded(least_median),
            most_median=_rounded(most_median),
        )


def _median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


def _median_and_range(values: list[float]) -> tuple[float, float, float]:
    """The median, between the values three standard errors below and above it. Zeros for too few.

    How many values fall below the true median is a matter of coin tosses, whatever their spread.
    """
    if len(values) < MIN_HISTORY:
        return 0.0, 0.0, 0.0
    ordered, middle = sorted(values), len(values) // 2
    margin = math.ceil(3 * math.sqrt(len(values)) / 2)
    return ordered[middle - margin], ordered[middle], ordered[middle + margin]


def _mean_without_longest(ordered: list[float]) -> float:
    return sum(ordered[:-1]) / (len(ordered) - 1)


def _mean_and_margin(values: list[float]) -> tuple[float, float]:
    """The margin is three standard errors."""
    mean = sum(values) / len(values)
    return mean, 3 * math.sqrt(sum((value - mean) ** 2 for value in values)) / len(values)


def _rounded(seconds: float) -> float:
    return round(max(seconds, 0.0), 5)
