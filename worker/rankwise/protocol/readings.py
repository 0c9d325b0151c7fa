"""What an agent has lately read from its pod's GPUs and CPU limit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuReading:
    """A value is None where the GPU does not give it."""

    use: float | None = None  # the share of time in which it ran kernels, from 0 to 1
    memory_bytes: int | None = None
    total_memory_bytes: int | None = None
    celsius: int | None = None
    is_throttled: bool = False  # its clock is held well below its usual one, but not for heat
    is_hot: bool = False  # its clock is held down for heat


@dataclass(frozen=True)
class Readings:
    gpus: tuple[GpuReading, ...] = ()  # those that ranks see, in their order
    cpu_throttled: float = 0.0  # the share of periods in which the pod reached its CPU limit
