"""What is seen of ranks while they run: their progress, and where those that make none are."""

from dataclasses import dataclass, field

from rankwise.protocol.codec import Word
from rankwise.protocol.verdict import Verdict

# A rank that has gone this long without a step or a collective is worth a closer look.
STILL_SECONDS = 3.0
# The same, while some rank's clean-up after an exception is waiting for its peers.
URGENT_STILL_SECONDS = 0.5


class RankActivity(Word):
    MOVING = "Moving"  # takes back an earlier state
    UNPROBED = "Unseen"  # has no probe, so it may be doing anything
    BUSY = "Busy"  # in anything but the calls below
    HOLDS_GIL = "HoldsGil"
    STOPPED = "Stopped"  # by a signal
    IN_BUILD_LOCK = "Locked"  # waits for an extension's build lock
    IN_RENDEZVOUS = "Meeting"  # in init_process_group
    IN_COLLECTIVE = "Calling"  # in another call that needs its peers
    IN_UNRECORDED_CALL = (
        "Exchanging"  # in a call whose progress is not recorded, such as Gloo's send
    )
    LOST_PEER = "GaveUp"  # failed because a peer went away or never came
    LEFT_GROUP = "Left"  # has destroyed its process group, or has nothing left to do but that
    EXITED = "Exited"


@dataclass(frozen=True)
class Collective:
    sequence: int
    kind: str | None = None  # None for one that cannot be compared with a peer's
    is_pending: bool = False
    location: str | None = None  # of the call
    is_from_backward: bool = False  # called by the autograd engine's thread, so at no line
    payload: str | None = None  # such as "72 x float32", for a kind in which it must be equal
    payload_bytes: int | None = None


@dataclass(frozen=True)
class Group:
    """A rank's latest collectives in one process group."""

    key: str  # the same in every member, and in nobody else
    backend: str
    size: int
    is_comparable: bool  # whether its sequence numbers are sure to mean the same to its peers
    collectives: tuple[Collective, ...]
    has_sends: bool = False  # it has been used for sends or receives too
    is_connecting: bool = False  # its first collective waits in NCCL's communicator set-up

    @property
    def pending(self) -> Collective | None:
        return next((it for it in self.collectives if it.is_pending), None)

    @property
    def last(self) -> int:
        return self.collectives[-1].sequence if self.collectives else 0


@dataclass(frozen=True)
class RankState:
    """A rank that is making no progress."""

    rank: int
    activity: RankActivity
    location: str | None = None
    stack: str | None = None
    memberships: tuple[str, ...] = ()  # the keys of its groups
    groups: tuple[Group, ...] = ()  # empty until there is a reason to read them
    attempt: int = 0
    marks: str = ""  # change whenever it makes progress
    still: float = field(default=0.0, compare=False)  # for how many seconds
    # The exception that it is handling while it waits for its peers, as in a `finally` block.
    exception: Verdict | None = None
    is_gpu_stuck: bool = False  # tested only once the attempt has failed

    JSON_KEYS = {"activity": "stance"}

    @property
    def apparent_activity(self) -> RankActivity:
        """No stack shows a wait for peers inside `backward()`, or in a wait for the GPU."""
        is_waiting = self.activity == RankActivity.BUSY and any(it.pending for it in self.groups)
        return RankActivity.IN_COLLECTIVE if is_waiting else self.activity
