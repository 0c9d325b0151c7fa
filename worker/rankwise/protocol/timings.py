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
    starved: float = 0.0  # how long it is ready to run but has no CPU
    # The range of work and loading together, without the odd extreme step. `starved` has been
    # taken off, unless `is_on_gpu`: a GPU may work on while its rank has no CPU.
    least: float = 0.0
    most: float = 0.0
    is_on_gpu: bool = False
    role: int = 0  # ranks that differ by design, as the stages of a pipeline do, differ in this
    timed_steps: int = 0  # so far, which tells a new split from an old one
    # The median of the same time as `least` and `most`, but over a few hundred steps, and the range
    # in which it surely lies. This tells ranks apart whose steps vary a lot. They are 0 at first.
    median: float = 0.0
    least_median: float = 0.0
    most_median: float = 0.0


@dataclass(frozen=True)
class SlowRank:
    """`reason` is a plain string, so that a reader accepts one that is newer than it."""

    rank: int
    factor: float  # its time for work and loading, over that of its peers
    node_name: str | None = None
    reason: str | None = None
