"""Reads scalars that may be on a GPU, without waiting for it."""

import math
import sys
import time
from collections.abc import Mapping
from numbers import Real
from typing import Any

from rankwise.probe.scalars import Origin
from rankwise.probe.steps import STEPS
from rankwise.protocol.progress import priority

# A read from a GPU takes some tens of microseconds for each tensor, so there are only so many.
_SECONDS_PER_GPU_READ = 0.04
_SECONDS_PER_CPU_READ = 0.002
_MAX_READ = 64


class ScalarReader:
    """Starts to copy tensors to the host in one call, and notes their values in a later one.

    Only the script's thread calls it, so it never touches CUDA during another thread's capture.
    """

    def __init__(self, origin: Origin) -> None:
        self._origin, self._due_at = origin, -math.inf
        self._values: dict[str, Any] = {}
        self._copies: list[Any] = []  # an event for each GPU from which values are on their way
        self._step: int | None = None

    def read(self, values: Mapping[str, Any], step: int, is_last: bool = False) -> None:
        """Skips these values if it has read others just now, or if those have yet to arrive."""
        torch, now = sys.modules["torch"], time.monotonic()
        if not (self._values or is_last or now >= self._due_at):
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        if not self._note_if_arrived() and not is_last:
            return
        if is_last or now >= self._due_at:
            self._start(values, step)
            seconds = _SECONDS_PER_GPU_READ if self._copies else _SECONDS_PER_CPU_READ
            self._due_at = now + seconds * len(self._values)
            if not self._copies:
                self._note_if_arrived()

    def _start(self, values: Mapping[str, Any], step: int) -> None:
        torch, started, devices = sys.modules["torch"], {}, set()
        for name in sorted(values, key=priority)[:_MAX_READ]:
            value = values[name]
            is_scalar = type(value) is torch.Tensor and value.numel() == 1
            if is_scalar and value.is_cuda:
                devices.add(value.device)
                with torch.cuda.device(value.device):  # or it may make a context on GPU 0
                    started[name] = value.detach().to("cpu", non_blocking=True)
            elif (is_scalar and value.is_cpu) or isinstance(value, Real):
                started[name] = value.detach() if is_scalar else value
        copies = [torch.cuda.current_stream(device).record_event() for device in devices]
        self._values, self._copies, self._step = started, copies, step

    def _note_if_arrived(self) -> bool:
        if not all(event.query() for event in self._copies):
            return False
        values, self._values, self._copies = self._values, {}, []
        for name, value in values.items():
            STEPS.scalars.note(self._origin, name, float(value), self._step)
        return True
