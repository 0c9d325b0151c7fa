"""What the command line asks a coordinator, for `status` and `stacks`, and what it is told."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from rankwise.protocol.signs import Stance

STEP_RATE = "steps/s"
# An agent waits a little over 2 s for a probe that is silent.
GATHERING_SECONDS = 4.0


@dataclass(frozen=True)
class Inquiry:
    """A coordinator passes one for stacks on to its agents."""

    wants_stacks: bool = False


@dataclass(frozen=True)
class NodeView:
    node: int
    is_connected: bool = False
    gpus: tuple[str, ...] | None = None
    preparing: str | None = None
    stances: tuple[Stance, ...] = ()  # by local rank, while they run


@dataclass(frozen=True)
class Trend:
    """The step rate and the reported metrics, at even intervals."""

    seconds: float = 0.0  # that they cover
    series: dict[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Stack:
    ranks: tuple[int, ...]
    stance: Stance
    location: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Stacks:
    """All of one node's."""

    stacks: tuple[Stack, ...] = ()


@dataclass(frozen=True)
class Answered:
    """The coordinator has said all."""


def grouped(stacks: Iterable[Stack]) -> list[Stack]:
    """One for each set of ranks that are alike. The odd one comes first."""
    groups: dict[Stack, list[int]] = defaultdict(list)
    for stack in stacks:
        groups[replace(stack, ranks=())] += stack.ranks
    merged = (replace(it, ranks=tuple(sorted(ranks))) for it, ranks in groups.items())
    waiting = (Stance.MEETING, Stance.CALLING, Stance.EXCHANGING)
    return sorted(merged, key=lambda it: (len(it.ranks), it.stance in waiting, it.ranks))
