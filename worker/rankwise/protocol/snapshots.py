"""What agents and the coordinator tell each other about snapshots and checkpoints.

As with the other messages, each one is whole. None is sent until a rank has asked for snapshots.
"""

from dataclasses import dataclass

from rankwise.protocol.codec import Word
from rankwise.protocol.work import Source

SLOTS = (0, 1)
SPAN_BYTES = 2**22


@dataclass(frozen=True)
class Snapshot:
    """Names the training state of all ranks at one step."""

    attempt: int
    number: int  # counts the snapshots that were ordered in that attempt
    step: int
    slot: int | None  # None if it goes straight to a checkpoint, for lack of memory
    call: int = 0  # counts a script's calls of `keep`, `train` or `fit`
    label: str = ""  # describes that call
    # A digest of how replicated tensors are laid out, which the ranks fill in. Empty without any.
    layout: str = ""
    nodes: int = 0  # how many took it. Each has a part
    # Every part has the whole model and optimizer, as with DDP. The ranks fill that in too.
    is_replicated: bool = False

    @property
    def key(self) -> tuple[int, int]:
        """Identifies it among the job's snapshots, and sorts them from the oldest."""
        return self.attempt, self.number


@dataclass(frozen=True)
class Copy:
    """One node's part of a snapshot, in its own pod or in another."""

    node: int
    snapshot: Snapshot


@dataclass(frozen=True)
class Peer:
    """Where a node's agent serves its snapshots to the job's other agents."""

    node: int
    host: str
    port: int


@dataclass(frozen=True)
class Holder:
    """A pod that has parts of a snapshot in its memory, and where it serves them."""

    host: str
    port: int
    parts: tuple[int, ...]  # the nodes that took them


@dataclass(frozen=True)
class Gathering:
    """How a node restores a snapshot that it cannot simply read from its own memory."""

    part: int  # the node whose ranks' state this node's ranks take, apart from their shards
    holders: tuple[Holder, ...]
    is_in_place: bool = False  # that part is all that it needs, and is fetched whole


@dataclass(frozen=True)
class Checkpoint:
    """A folder that has a manifest, and so was written to its end."""

    folder: str
    snapshot: Snapshot


@dataclass(frozen=True)
class Listing:
    """The checkpoints that node 0 has found, the newest first."""

    own: tuple[Checkpoint, ...] = ()
    given: tuple[Checkpoint, ...] = ()  # in `spec.checkpoint.from`
    skipped: tuple[str, ...] = ()  # why other folders cannot be used
    problem: str | None = None  # why the volume cannot be read


@dataclass(frozen=True)
class Restore:
    """What all ranks of an attempt go on from."""

    source: Source = Source.NOTHING
    snapshot: Snapshot | None = None
    folder: str | None = None  # if it comes from a checkpoint
    problem: str | None = None  # why the ranks must fail, and not start over


@dataclass(frozen=True)
class Round:
    """The order to take one snapshot, when the ranks reach its step."""

    snapshot: Snapshot
    is_final: bool = False  # the ranks then wait to be stopped


@dataclass(frozen=True)
class RoundResult:
    """What has come of a round, for one rank or for a whole node."""

    number: int
    taken: Snapshot | None = None  # None if a rank had passed the step, or was not ready
    pause: float = 0.0  # for how long it held training up
    step_seconds: float = 0.0
    copy_seconds: float = 0.0  # for fetching the copy of another node's part
    copy_problem: str | None = None
    are_unlike: bool = False  # the ranks' replicated tensors have turned out to differ in shape


@dataclass(frozen=True)
class Write:
    """The order to write a snapshot to a checkpoint."""

    snapshot: Snapshot
    folder: str
    has_all_parts: bool = False  # every rank has written its files, so rank 0 adds the manifest
    rejected: tuple[str, ...] = ()  # the folders that do not count towards `keep`


@dataclass(frozen=True)
class WriteResult:
    key: tuple[int, ...]  # of the snapshot
    is_whole: bool = False  # the manifest is written too
    problem: str | None = None


class Ending(Word):
    """How the last snapshot of an attempt that is being stopped has turned out."""

    SAVED = "Saved"  # it will outlive the stop, so the ranks have nothing left to do
    UNSAVED = "Unsaved"  # the ranks go on until SIGTERM, as they would without snapshots


@dataclass(frozen=True)
class SnapshotOrder:
    """What the coordinator wants of one agent. The agent answers the first with its report."""

    attempt: int
    restore: Restore | None = None  # None until every node has reported
    gathering: Gathering | None = None  # if this node needs other pods for that snapshot
    uses_memory: bool = True
    shares: bool = True  # a node holds replicated tensors once, and not once for each rank
    round: Round | None = None
    copy_from: Peer | None = None  # the node whose part of each snapshot this node also holds
    write: Write | None = None
    abandoned: str | None = None  # the folder of a write that has failed, to be removed
    ending: Ending | None = None
    keeps_restored: bool = False  # even without `uses_memory`, since nothing newer is safe yet


@dataclass(frozen=True)
class SnapshotReport:
    """An agent's whole state, as far as snapshots go."""

    attempt: int
    address: Peer | None = None
    # What its memory held when the attempt began.
    held: tuple[Copy, ...] = ()  # with the replicated tensors; the pod may have run another node
    copies: tuple[Copy, ...] = ()
    # What the attempt before went on from, if this pod ran a node in it and knows.
    former: Restore | None = None
    listing: Listing | None = None  # only from node 0
    call: int | None = None  # the one that all of its ranks are in, if there is one
    label: str = ""
    # Digests of its ranks' replicated tensors. None until all are ready to take snapshots.
    replicas: tuple[str, ...] | None = None
    step: int | None = None  # the furthest that one of its ranks has restored or committed
    round: RoundResult | None = None
    write: WriteResult | None = None
    no_room: str | None = None  # why snapshots do not fit in its memory
    unusable: str | None = None  # why what it was to restore is damaged or out of reach


@dataclass(frozen=True)
class Span:
    """Some bytes of one rank's file."""

    local_rank: int
    offset: int
    length: int  # at most SPAN_BYTES


@dataclass(frozen=True)
class Fetch:
    """One agent's request to another, for a node's part of a snapshot."""

    node: int
    snapshot: Snapshot
    with_shared: bool  # also the replicated tensors
    span: Span | None = None  # only this much of it. More such requests may follow


@dataclass(frozen=True)
class Parts:
    """The answer to a `Fetch`. So many bytes of each file follow it."""

    sizes: tuple[int, ...]
