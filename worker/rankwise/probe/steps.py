"""Counts a script's steps, and keeps what it reports."""

import collections
import contextlib
import operator
import os
import sys
import time
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankwise.probe import compiled_steps
from rankwise.probe.groups import world
from rankwise.probe.scalars import Origin, Scalars
from rankwise.protocol.progress import MAX_METRICS, ProgressSample
from rankwise.startup import is_rank

RATE_SECONDS = 10.0
_MAX_OPTIMIZERS = 4096


class _StepSeries:
    """One series of step numbers with their times, from which the recent rate is worked out.

    The script's thread calls `reach`, and only the sampler calls `progress`.
    """

    def __init__(self) -> None:
        self.first: tuple[float, int] | None = None  # when, and which step
        self.latest: tuple[float, int] | None = None
        self._window: collections.deque[tuple[float, int]] = collections.deque()

    def reach(self, step: int) -> None:
        if not self.latest or step != self.latest[1]:
            self.latest = time.monotonic(), step
            self.first = self.first or self.latest

    def progress(self) -> ProgressSample | None:
        first, latest, window = self.first, self.latest, self._window
        if not first or not latest:
            return None
        if not window or window[-1] != latest:
            window.extend([latest] if window else [first, latest])
        while len(window) > 2 and latest[0] - window[1][0] >= RATE_SECONDS:
            window.popleft()
        seconds, steps = latest[0] - window[0][0], latest[1] - window[0][1]
        rate = steps / seconds if seconds > 0 and steps > 0 else None
        return ProgressSample(step=latest[1], rate=rate, stepping=latest[0] - first[0])


class Steps:
    """The steps counted from optimizers, and the step and metrics that the script has reported.

    `STEPS` is the only instance. The script's thread writes it on every step, so that path must
    stay cheap and takes no lock. A reported step takes precedence over that of `keep` or a
    framework, and that over the count.
    """

    def __init__(self) -> None:
        self.ticks = 0  # goes up with every optimizer step and every report
        self.reported_start: int | None = None  # the first report's step, less the steps before it
        self.on_first_step: Callable[[], None] | None = None
        self._counted, self._reported = _StepSeries(), _StepSeries()
        self._global = _StepSeries()  # of `keep` or a framework
        self._total: int | None = None  # the step at which that series ends
        self._is_followed = False  # it comes from a framework
        self._reports_agree = True  # the script reports the same steps, and not tokens, say
        self._stepped: set[int] = set()  # the ids of the optimizers seen in this step
        self._restored_step: int | None = None  # from which the count goes on, until a commit
        self._counted_at_commit: int | None = None
        self.has_skipped_update = False  # no optimizer has stepped between the last two commits
        self.scalars = Scalars()

    @property
    def step(self) -> int | None:
        """The step that status shows."""
        if latest := self._reported.latest or self._global.latest:
            return latest[1]
        if self._restored_step is None:
            return self.counted_step
        return self._restored_step + (self.counted_step or 0)

    @property
    def counted_step(self) -> int | None:
        """How many steps the optimizers have taken in this process."""
        return self._counted.latest[1] if self._counted.latest else None

    @property
    def reported_step(self) -> int | None:
        return self._reported.latest[1] if self._reported.latest else None

    def hook_into(self, optimizer_module: ModuleType) -> None:
        """Registers a hook that runs after the step of every PyTorch optimizer."""
        compiler = sys.modules.get("torch.compiler")
        is_compiling = (
            getattr(compiler, "is_compiling", None) or sys.modules["torch._utils"].is_compiling
        )

        count: Callable[[object], None] = self._count
        with contextlib.suppress(KeyError, AttributeError):  # a PyTorch whose insides differ
            compiled_steps.watch(self._count)
            # After a graph break, Dynamo would compile this too.
            count = sys.modules["torch._compile"]._disable_dynamo(lambda one: self._count(one))

        def after_step(optimizer: object, *_: object) -> None:
            if is_compiling():
                compiled_steps.note_step(optimizer)
            elif _is_inside_another_step():
                self.ticks += 1
            else:
                count(optimizer)

        optimizer_module.register_optimizer_step_post_hook(after_step)

    def _count(self, optimizer: object) -> None:
        """Counts a new step when an optimizer steps again, so that several count as one."""
        self.ticks += 1
        latest = self._counted.latest
        if not latest or id(optimizer) in self._stepped or len(self._stepped) > _MAX_OPTIMIZERS:
            self._stepped.clear()
            self._counted.reach(latest[1] + 1 if latest else 1)
        self._stepped.add(id(optimizer))
        self._notify_first_step()

    def report(self, step: int | None, metrics: dict[str, float]) -> None:
        self.ticks += 1
        if step is not None:
            if self.reported_start is None:
                self.reported_start = max(step - (self.counted_step or 1), 0)
            self._reported.reach(step)
            self._reports_agree = not self._global.latest or abs(step - self._global.latest[1]) <= 1
            self._notify_first_step()
        for name, value in metrics.items():
            self.scalars.note(Origin.REPORT, name, value, self.step)
        if metrics and len(self.scalars.names(Origin.REPORT)) > MAX_METRICS:
            message = f"status keeps only the first {MAX_METRICS} metrics, and always the loss"
            warnings.warn(message, stacklevel=3)

    def expect(self, total: int | None) -> None:
        """Notes the step at which a loop with `keep` will end, if that is known."""
        self._total, self._is_followed = total, False

    def restore(self, step: int) -> None:
        """Notes the step of a state that has been restored. That is not yet progress."""
        self._restored_step = step

    def commit(self, step: int) -> None:
        """Notes a step that can be resumed from. A framework's own number for it is preferred."""
        self.ticks += 1
        self.has_skipped_update = self.counted_step == self._counted_at_commit
        self._counted_at_commit = self.counted_step
        if not self._is_followed:
            self._global.reach(step)
        self._notify_first_step()

    def follow(self, step: int, total: float) -> None:
        """Notes a framework's global step. Its total is negative or infinite if there is none."""
        self.ticks += 1
        self._total, self._is_followed = int(total) if 0 < total < 2**53 else None, True
        self._global.reach(step)
        self._notify_first_step()

    def _notify_first_step(self) -> None:
        """Calls `on_first_step`, the first time only."""
        if callback := self.on_first_step:
            self.on_first_step = None
            callback()

    def progress(self) -> ProgressSample:
        counted = self._counted.progress() or ProgressSample()
        reported, inferred = self._reported.progress(), self._global.progress()
        chosen, total = reported or inferred or counted, self._total
        has_total = inferred and self._reports_agree and (chosen.step or 0) <= (total or 0)
        return ProgressSample(
            step=chosen.step,
            is_reported=chosen is not counted,
            is_inferred=chosen is inferred,
            rate=chosen.rate,
            stepping=max(chosen.stepping, counted.stepping),
            metrics=(metrics := self.scalars.shown()),
            reported=tuple(name for name in metrics if self.scalars.has(Origin.REPORT, name)),
            total_steps=total if has_total else None,
            not_finite=self.scalars.not_finite(_rank()),
        )


def _is_inside_another_step() -> bool:
    """Whether the optimizer whose hook calls this was stepped inside another's `step`."""
    caller = sys._getframe(2)
    frame = caller.f_back
    while frame:
        if frame.f_code is caller.f_code:
            return True
        frame = frame.f_back
    return False


def _rank() -> int:
    """A process without a RANK, as under `mp.spawn`, has the one in its process group."""
    if is_rank() and (rank := os.environ.get("RANK", "")).isdecimal():
        return int(rank)
    return group[0] if (group := world()) else 0


STEPS = Steps()


def report(step: int | None = None, **metrics: Any) -> None:
    """Shows a step and some numbers in the job's status. Outside a job it does nothing.

    A metric is a number or a tensor with one element, which is read at once.
    """
    if step is not None and not 0 <= operator.index(step) < 2**63:
        raise ValueError(f"step is {step}, but must be a whole number from 0")
    numbers = {}
    for name, value in metrics.items():
        if not hasattr(value, "__float__"):
            raise TypeError(f"the metric {name} is a {type(value).__name__}, but must be a number")
        number = value.item() if hasattr(value, "item") else value
        numbers[name] = float(number)
    STEPS.report(None if step is None else operator.index(step), numbers)
