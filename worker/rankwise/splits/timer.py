"""Chooses the steps to time, and collects their results."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankwise.protocol.timings import TimeSplit
from rankwise.splits.clocks import clock_for
from rankwise.splits.hooks import Hooks
from rankwise.splits.step import TimedStep, has_custom_groups
from rankwise.splits.window import Window

WARM_UP_STEPS = 3
# Steps are timed this far apart on average, or further if they would cost more than that share.
SPACING_SECONDS, COST_SHARE = 1 / 3, 0.0025
_STEP_COST_SECONDS = 700e-6  # to put the hooks in place and remove them
_MAX_UNREAD = 4
_GOLDEN_RATIO = 0.6180339887


def is_timed(step: int, share: float) -> bool:
    """Picks this share of all steps, evenly but with no period that an evaluation could share.

    Ranks pick the same steps, so that the job pays for the timing once and not once for each rank.
    """
    return step * _GOLDEN_RATIO % 1 < share


class StepTimer:
    """Times some of a rank's steps. All but `split` runs on the script's thread, after a step."""

    def __init__(
        self, counted_step: Callable[[], int | None], is_capturing: Callable[[], bool]
    ) -> None:
        self._counted_step, self._is_capturing = counted_step, is_capturing
        self._window, self._hooks = Window(), Hooks()
        self._step = 0
        self._stepped_at: collections.deque[float] = collections.deque(maxlen=17)
        self._spacing = SPACING_SECONDS
        self._current: TimedStep | None = None
        self._unread: collections.deque[TimedStep] = collections.deque()  # the GPU is behind
        self._has_seen_compiler = self._has_failed = False

    def hook_into(self, optimizer_module: ModuleType) -> None:
        """Call it after the hook that counts steps has been registered."""
        is_compiling = sys.modules["torch.compiler"].is_compiling
        # After a graph break, Dynamo would compile the timer's own code, again and again.
        uncompiled = sys.modules["torch._compile"]._disable_dynamo(
            lambda one: self._after_step(one)
        )

        def after_step(optimizer: object, *_: object) -> None:
            if not is_compiling():
                uncompiled(optimizer)

        optimizer_module.register_optimizer_step_post_hook(after_step)

    def split(self, rank: int) -> TimeSplit | None:
        return None if self._has_failed else self._window.split(rank)

    def _after_step(self, optimizer: Any) -> None:
        step = self._counted_step() or 0
        if step == self._step or self._has_failed:
            return
        now = time.monotonic()
        self._step = step
        self._stepped_at.append(now)
        try:
            self._finish_step()
            if self._is_capturing():  # even a query of an event would ruin the capture
                return
            while self._unread and self._unread[0].can_be_read:
                self._window.add(self._unread.popleft().read(), now)
            seconds = (now - self._stepped_at[0]) / max(len(self._stepped_at) - 1, 1)
            if step >= WARM_UP_STEPS and is_timed(step, seconds / self._spacing):
                self._begin_step(optimizer)
        except Exception:  # a PyTorch whose insides differ, or a GPU that has failed
            self._has_failed = True
            with contextlib.suppress(Exception):
                self._hooks.remove()

    def _begin_step(self, optimizer: Any) -> None:
        groups = [group["params"] for group in optimizer.param_groups if group["params"]]
        if not groups or len(self._unread) >= _MAX_UNREAD or has_custom_groups():
            return
        if not self._has_seen_compiler and "torch._dynamo" in sys.modules:
            self._has_seen_compiler, self._hooks = True, Hooks()  # which hide from it
        if clock := clock_for(groups[0][0].device):
            self._current = TimedStep(clock, sum(map(len, groups)), self._is_capturing)
            self._hooks.install(self._current)

    def _finish_step(self) -> None:
        if step := self._current:
            self._current = None
            self._hooks.remove()
            step.finish()
            self._unread.append(step)
            cost = _STEP_COST_SECONDS + step.marks * step.clock.mark_seconds
            # A step with an evaluation in it has many marks, so the spacing grows only gradually.
            self._spacing = max(SPACING_SECONDS, min(cost / COST_SHARE, 2 * self._spacing))
