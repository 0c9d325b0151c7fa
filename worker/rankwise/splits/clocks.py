"""The two clocks by which a step is timed. Each makes marks, which can be compared later."""

import contextlib
import os
import sys
import time
from typing import Any, Protocol


class Clock(Protocol):
    mark_seconds: float  # what a mark costs, at a generous guess
    stream: Any  # the CUDA stream that it follows, if any

    def mark(self) -> Any: ...

    def has_reached(self, mark: Any) -> bool: ...

    def seconds(self, start: Any, end: Any) -> float: ...


class CpuClock:
    mark_seconds, stream = 15e-6, None

    def mark(self) -> float:
        return time.perf_counter()

    def has_reached(self, mark: float) -> bool:
        return True

    def seconds(self, start: float, end: float) -> float:
        return end - start


class GpuClock:
    """Marks are events on the script's stream, since the CPU runs ahead of the GPU.

    So a wait of the CPU counts only as far as it leaves that stream idle. Nothing here blocks.
    """

    mark_seconds = 30e-6

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def mark(self) -> Any:
        event = sys.modules["torch.cuda"].Event(enable_timing=True)
        event.record(self.stream)
        return event

    def has_reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000


def clock_for(device: Any) -> Clock | None:
    """The clock for a rank whose parameters are on this device. It creates no CUDA context."""
    cuda = sys.modules["torch.cuda"]
    if device.type == "cuda":
        return GpuClock(cuda.current_stream(device))
    if device.type != "cpu":
        return None
    # Parameters that are offloaded to the CPU still train on a GPU.
    native = sys.modules["torch._C"]
    uses_gpu = cuda.is_initialized() and native._cuda_hasPrimaryContext(cuda.current_device())
    return GpuClock(cuda.current_stream()) if uses_gpu else CpuClock()


def starved_seconds() -> float:
    """How long this thread has been ready to run but had no CPU. It is 0 if Linux does not say."""
    with contextlib.suppress(OSError):
        file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            return int(os.read(file, 100).split()[1]) / 1e9
        finally:
            os.close(file)
    return 0.0
