"""Where each rank's time goes, and which ranks hold the others up."""

from dataclasses import dataclass

from rankwise.protocol.codec import Word

MAX_SLOW_RANKS = 8


class SlowReason(Word):
    DATA_LOADER = "DataLoader"
    CPU_THROTTLING = "CpuThrottling"
    GPU_THROTTLING = "GpuThrottling"
    GPU_HEAT = "GpuHeat"


@dataclass(frozen=True)
class TimeSplit:
    """One rank's usual step of late, in seconds by its own clock. The parts add up to the step."""

    rank: int
    work: float = 0.0
    loader: float = 0.0  # waiting for its data loader
    peers: float = 0.0  # waiting for other ranks


@dataclass(frozen=True)
class SlowRank:
    """`reason` is a plain string, so that a reader accepts one that is newer than it."""

    rank: int
    factor: float  # its time for work and loading, over that of its peers
    node_name: str | None = None
    reason: str | None = None
