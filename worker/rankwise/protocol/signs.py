"""What is seen of ranks while they run: their progress, and where those that make none are."""

from dataclasses import dataclass, field

from rankwise.protocol.codec import Word
from rankwise.protocol.verdict import Verdict

MAX_METRICS = 16
METRIC_NAME_BYTES = 40
# A rank that has gone this long without a step or a collective is worth a closer look.
STILL_SECONDS = 3.0
# The same, while some rank's clean-up after an exception is waiting for its peers.
URGENT_STILL_SECONDS = 0.5


@dataclass(frozen=True)
class Pulse:
    """The progress of a rank, a node or a whole attempt."""

    attempt: int = 0
    step: int | None = None
    is_reported: bool = False  # by the script, rather than counted
    rate: float | None = None  # steps per second
    stepping: float = 0.0  # seconds from the first step to the latest
    usual_pause: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    lines: int = 0  # of output
    age: float = field(default=0.0, compare=False)  # of the attempt


@dataclass(frozen=True)
class Progress:
    step: int | None = None
    steps_per_second: float | None = None
    goodput: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Stance(Word):
    MOVING = "Moving"  # takes back an earlier sighting
    UNSEEN = "Unseen"  # has no probe, so it may be doing anything
    BUSY = "Busy"  # in anything but the calls below
    HOLDS_GIL = "HoldsGil"
    STOPPED = "Stopped"  # by a signal
    LOCKED = "Locked"  # waits for an extension's build lock
    MEETING = "Meeting"  # in init_process_group
    CALLING = "Calling"  # in another call that needs its peers
    EXCHANGING = "Exchanging"  # in a call whose progress is not recorded, such as Gloo's send
    GAVE_UP = "GaveUp"  # failed because a peer went away or never came
    LEFT = "Left"  # has destroyed its process group, or has nothing left to do but that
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
class Sighting:
    """A rank that is making no progress."""

    rank: int
    stance: Stance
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

    @property
    def apparent_stance(self) -> Stance:
        """No stack shows a wait for peers inside `backward()`, or in a wait for the GPU."""
        is_waiting = self.stance == Stance.BUSY and any(it.pending for it in self.groups)
        return Stance.CALLING if is_waiting else self.stance


def combine(pulses: list[Pulse]) -> Pulse:
    """The furthest step, a reported one first. Of two values for a metric, the earlier wins."""
    ahead = max(pulses, key=lambda it: (it.is_reported, it.step or 0), default=None)
    metrics = {name: value for it in reversed(pulses) for name, value in it.metrics.items()}
    if not ahead:
        return Pulse()
    return Pulse(
        step=ahead.step,
        is_reported=ahead.is_reported,
        rate=ahead.rate,
        stepping=max(it.stepping for it in pulses),
        usual_pause=max(it.usual_pause for it in pulses),
        metrics=dict(sorted(metrics.items())[:MAX_METRICS]),
        lines=sum(it.lines for it in pulses),
        age=max(it.age for it in pulses),
    )
