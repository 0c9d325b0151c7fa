"""The latest value of each of a rank's metrics, and which of them are not finite."""

import enum
import functools
import math
import re
import sys
import zlib
from dataclasses import dataclass

from rankwise.protocol.progress import (
    MAX_METRICS,
    MAX_NOT_FINITE,
    METRIC_NAME_BYTES,
    NotFinite,
    is_training_loss,
    priority,
)
from rankwise.text import abridge, one_line

# Of each origin. More are followed than are shown, since any of them may turn NaN.
_MAX_NAMES = 256
# Some values are not finite now and then in a healthy job. They count after so many in a row.
_VALUES_IN_A_ROW = 5
# A gradient scaler starts with a scale that overflows, and halves it in each step that it skips.
_OVERFLOWING_STEPS = 25
_OF_EVALUATION = r"(eval|val|valid|validation|test)[/_. -]"


class Origin(enum.IntEnum):
    """Where a value comes from. If several have a metric of the same name, the first wins."""

    REPORT = 0
    STEP = 1  # the loss that a framework's step returned. It is only tested, and never shown
    FRAMEWORK = 2
    TRACKER = 3  # TensorBoard or Weights & Biases


@dataclass(frozen=True)
class _Lapse:
    """A run of values that are not finite."""

    step: int | None  # of the first
    values: int
    is_alarm: bool


class Scalars:
    """Any thread may call `note`, and the probe's thread reads. Neither takes a lock."""

    def __init__(self) -> None:
        self._values: dict[Origin, dict[str, float]] = {origin: {} for origin in Origin}
        self._lapses: dict[tuple[Origin, str], _Lapse] = {}

    def names(self, origin: Origin) -> list[str]:
        return list(self._values[origin])

    def has(self, origin: Origin, name: str) -> bool:
        return _shorten(name) in self._values[origin]

    def note(self, origin: Origin, name: str, value: float, step: int | None) -> None:
        name, values = _shorten(name), self._values[origin]
        if name not in values and len(values) >= _MAX_NAMES and not is_training_loss(name):
            return
        key = origin, name
        if math.isfinite(value):
            self._lapses.pop(key, None)
        elif key in self._lapses or not _is_starting_value(origin, name, values.get(name), value):
            lapse = self._lapses.get(key) or _Lapse(step, 0, False)
            count, steps = lapse.values + 1, (step or 0) - (lapse.step or step or 0)
            self._lapses[key] = _Lapse(lapse.step, count, _is_alarm(origin, name, count, steps))
        values[name] = value

    def not_finite(self, rank: int) -> tuple[NotFinite, ...]:
        alarms: dict[str, NotFinite] = {}
        for (origin, name), lapse in sorted(self._lapses.copy().items()):
            is_overridden = origin != Origin.REPORT and name in self._values[Origin.REPORT]
            if lapse.is_alarm and not is_overridden:
                alarms.setdefault(name, NotFinite(name, rank, lapse.step))
        return tuple(alarms[name] for name in sorted(alarms, key=priority)[:MAX_NOT_FINITE])

    def shown(self) -> dict[str, float]:
        """The finite values that status has room for. Those that came first keep their places."""
        latest: dict[str, float] = {}
        for origin in (Origin.TRACKER, Origin.FRAMEWORK, Origin.REPORT):
            latest |= self._values[origin].copy()
        for alarm in self.not_finite(0):
            latest.pop(alarm.name, None)
        reported = self._values[Origin.REPORT]
        names = [name for name, value in latest.items() if math.isfinite(value)]
        names.sort(key=lambda name: priority(name, name in reported))
        return {name: latest[name] for name in names[:MAX_METRICS]}


def _is_starting_value(origin: Origin, name: str, former: float | None, value: float) -> bool:
    """Whether a metric has never been finite, and need not be in a healthy job.

    A "best so far" starts at infinity. A score is NaN for a class that the evaluation's data lacks.
    """
    if former is not None and math.isfinite(former):
        return False
    if math.isinf(value):
        return not is_training_loss(name) and not _is_of_gradients(name)
    is_score = bool(re.match(_OF_EVALUATION, name, re.I)) and "loss" not in name.lower()
    return is_score and origin != Origin.REPORT


def _is_alarm(origin: Origin, name: str, values: int, steps: int) -> bool:
    if origin == Origin.STEP:  # a batch without labels has no loss, and the Trainer allows for it
        return values >= _VALUES_IN_A_ROW
    if _is_of_gradients(name):
        return values >= _VALUES_IN_A_ROW and max(values, steps) >= _OVERFLOWING_STEPS
    return True


def _is_of_gradients(name: str) -> bool:
    return any(word in name.lower() for word in ("grad", "gnorm", "total_norm"))


@functools.lru_cache(4 * _MAX_NAMES)
def _shorten(name: str) -> str:
    """A long name keeps its start and its end, and gets a checksum to tell it from its like."""
    name = one_line(name, sys.maxsize)
    if len(name.encode()) <= METRIC_NAME_BYTES:
        return name
    checksum = f"~{zlib.crc32(name.encode()) >> 8:06x}"
    return abridge(name, METRIC_NAME_BYTES - len(checksum)) + checksum
