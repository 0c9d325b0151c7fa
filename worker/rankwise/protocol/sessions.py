"""What a rank and its agent tell each other about snapshots, as lines of JSON on a Unix socket.

A connection lasts for one call of `keep`, `train` or `fit`. The rank sends `Open` and then its
`RankReport`s. The agent sends the descriptors of the rank's memory, then `Opened`, and then
`RankOrder`s. Both ends run the same worker, so these fields need no compatibility.

To reshard a snapshot, a rank opens a second connection, on which it sends `Fetch`es with a span.
"""

from dataclasses import dataclass

from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.snapshots import Restore, RoundResult, SnapshotOrder, WriteResult


@dataclass(frozen=True)
class Open:
    secret: str
    attempt: int
    pid: int
    rank: int | None  # None in a process that has no RANK and is in no group
    label: str
    group_size: int | None  # None unless it is in a process group with others
    is_for_reading: bool = False


@dataclass(frozen=True)
class Place:
    """A rank's place in its job."""

    rank: int
    position: NodePosition

    @property
    def local_rank(self) -> int:
        return self.rank - self.position.rank(0)

    @property
    def world_size(self) -> int:
        return self.position.world_size


@dataclass(frozen=True)
class Opened:
    place: Place | None = None  # None if this process cannot have snapshots
    job: str = ""  # its UID
    config: CheckpointConfig = CheckpointConfig()
    restore: Restore = Restore()
    warning: str | None = None
    # If the rank must read the snapshot through its agent, the former rank whose state it takes.
    former_rank: int | None = None


@dataclass(frozen=True)
class ReadAnswer:
    """The bytes of the span follow it, unless there is a problem."""

    problem: str | None = None


@dataclass(frozen=True)
class Size:
    """The bytes that one snapshot of a rank needs."""

    own: int
    shared: int  # for the replicated tensors of all the node's ranks together


@dataclass(frozen=True)
class RankReport:
    size: Size | None = None
    replicas: str | None = None  # a digest of its replicated tensors, once it is ready
    round: RoundResult | None = None
    write: WriteResult | None = None
    no_room: str | None = None
    unusable: str | None = None


@dataclass(frozen=True)
class RankOrder:
    order: SnapshotOrder
    granted: Size | None = None  # the rank may allocate this much in each slot


def socket_path(name: str) -> str:
    """A name that is no path is in Linux's abstract namespace."""
    return name if name.startswith("/") else f"\0{name}"
