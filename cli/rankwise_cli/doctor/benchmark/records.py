"""What ranks tell the CLI. Each record is one line of JSON in the rank's output."""

import dataclasses
import json
from dataclasses import dataclass
from typing import ClassVar

PREFIX = "doctor-record "
# Tells the crash that the job stages from any real failure.
CRASH_EXIT_CODE = 86
MACHINE_VARIABLE = "DOCTOR_MACHINE"

# Who takes part in a timed all-reduce.
WORLD, NODE, NODE_PAIR, GPU_PAIR = "World", "Node", "NodePair", "GpuPair"


@dataclass(frozen=True)
class Placement:
    """Where a rank runs, and on what."""

    KIND: ClassVar[str] = "placement"
    rank: int
    node: int
    local_rank: int
    machine: str
    torch: str
    gpu: str | None = None  # the model; None on a CPU
    gpu_uuid: str | None = None


@dataclass(frozen=True)
class Waiting:
    """Rank 0 listens on this loopback port. A connection to it starts the measurements."""

    KIND: ClassVar[str] = "waiting"
    port: int


@dataclass(frozen=True)
class SumCheck:
    """How many elements of an all-reduce over all ranks were wrong on this rank."""

    KIND: ClassVar[str] = "sum-check"
    rank: int
    wrong: int
    elements: int


@dataclass(frozen=True)
class Matmul:
    """The speed of one rank's matrix multiplications."""

    KIND: ClassVar[str] = "matmul"
    rank: int
    dtype: str
    tflops: float


@dataclass(frozen=True)
class AllReduce:
    """The time of one all-reduce of `size` bytes among `ranks` ranks."""

    KIND: ClassVar[str] = "all-reduce"
    scope: str
    members: tuple[int, ...]  # ranks for a GPU pair, nothing for the world, and otherwise nodes
    ranks: int
    size: int
    seconds: float

    @property
    def bus_bandwidth(self) -> float:
        """In GB/s, as nccl-tests computes it: comparable to a link's speed at any rank count."""
        return self.size / 1e9 / self.seconds * 2 * (self.ranks - 1) / self.ranks


@dataclass(frozen=True)
class Network:
    """The transports that NCCL connected for a rank, and the RDMA devices that it could see."""

    KIND: ClassVar[str] = "network"
    rank: int
    transports: tuple[str, ...]
    machine_rdma: tuple[str, ...] = ()  # the devices in /sys, which a pod may be unable to open
    pod_has_rdma: bool = False
    rdma_disabled_by: str | None = None  # a setting, as NAME=VALUE


Record = Placement | Waiting | SumCheck | Matmul | AllReduce | Network


def as_line(record: Record) -> str:
    return f"{PREFIX}{record.KIND} {json.dumps(dataclasses.asdict(record))}"


def emit(record: Record) -> None:
    print(as_line(record), flush=True)
