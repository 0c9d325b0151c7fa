"""What the command line asks a coordinator, for `status` and `stacks`, and what it is told."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from rankwise.protocol.rank_state import RankActivity

STEP_RATE = "steps/s"
# An agent waits a little over 2 s for a probe that is silent.
GATHERING_SECONDS = 4.0


@dataclass(frozen=True)
class Query:
    """A coordinator passes one for stacks on to its agents."""

    wants_stacks: bool = False


@dataclass(frozen=True)
class NodeView:
    node: int
    is_connected: bool = False
    gpus: tuple[str, ...] | None = None
    preparing: str | None = None
    activities: tuple[RankActivity, ...] = ()  # by local rank, while they run

    JSON_KEYS = {"activities": "stances"}


@dataclass(frozen=True)
class Trend:
    """The step rate and the reported metrics, at even intervals."""

    seconds: float = 0.0  # that they cover
    series: dict[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Stack:
    ranks: tuple[int, ...]
    activity: RankActivity
    location: str | None = None
    text: str | None = None

    JSON_KEYS = {"activity": "stance"}


@dataclass(frozen=True)
class Stacks:
    """All of one node's."""

    stacks: tuple[Stack, ...] = ()


@dataclass(frozen=True)
class EndOfAnswer:
    """The coordinator has said all."""


def grouped(stacks: Iterable[Stack]) -> list[Stack]:
    """One for each set of ranks that are alike. The odd one comes first."""
    groups: dict[Stack, list[int]] = defaultdict(list)
    for stack in stacks:
        groups[replace(stack, ranks=())] += stack.ranks
    merged = (replace(it, ranks=tuple(sorted(ranks))) for it, ranks in groups.items())
    waiting = (
        RankActivity.IN_RENDEZVOUS,
        RankActivity.IN_COLLECTIVE,
        RankActivity.IN_UNRECORDED_CALL,
    )
    return sorted(merged, key=lambda it: (len(it.ranks), it.activity in waiting, it.ranks))
