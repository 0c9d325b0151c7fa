"""What the command line asks a coordinator, for `status` and `stacks`, and what it is told."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from rankwise.protocol.progress import MAX_METRICS
from rankwise.protocol.rank_state import RankActivity
from rankwise.protocol.readings import Readings
from rankwise.protocol.timings import TimeSplit

STEP_RATE = "steps/s"
MAX_SERIES = 1 + MAX_METRICS
CHART_POINTS = 36
# How long to wait for agents' stacks. Each waits a little over 2 s for a probe that is silent.
GATHERING_SECONDS = 4.0


@dataclass(frozen=True)
class Query:
    """Asks for the status of each node, or for stacks, which the coordinator asks agents for."""

    wants_stacks: bool = False


@dataclass(frozen=True)
class NodeView:
    """One pod, as `rankwise status` shows it."""

    node: int  # the pod's index; the report's `Assignment` says which node it runs
    is_connected: bool = False
    gpus: tuple[str, ...] | None = None
    preparing: str | None = None
    activities: tuple[RankActivity, ...] = ()  # by local rank, while they run
    runs_node: int | None = None  # in the latest attempt; a first release's worker never says
    is_spare: bool = False  # an attempt is running without it
    is_warm: bool = False  # a spare's standbys have loaded, or it will have none
    splits: tuple[TimeSplit, ...] = ()
    readings: Readings | None = None

    JSON_KEYS = {"activities": "stances"}


@dataclass(frozen=True)
class Trend:
    """The step rate and the reported metrics, at even intervals."""

    seconds: float = 0.0  # that they cover
    series: dict[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Stack:
    """The stack that these ranks share."""

    ranks: tuple[int, ...]
    activity: RankActivity
    location: str | None = None
    text: str | None = None

    JSON_KEYS = {"activity": "stance"}


@dataclass(frozen=True)
class Stacks:
    """An agent's answer: the stacks of all its ranks."""

    stacks: tuple[Stack, ...] = ()


@dataclass(frozen=True)
class EndOfAnswer:
    """Follows the last message of an answer."""


def averaged(values: Sequence[float]) -> list[float]:
    """The values, averaged in even runs so that there are at most `CHART_POINTS`."""
    width = min(len(values), CHART_POINTS)
    edges = [len(values) * column // width for column in range(width + 1)] if values else []
    return [_mean(values[a:b]) for a, b in itertools.pairwise(edges)]


def _mean(values: Sequence[float]) -> float:
    """It is finite even for the largest floats, and far cheaper than `statistics.mean`."""
    return min(max(sum(value / len(values) for value in values), min(values)), max(values))


def grouped(stacks: Iterable[Stack]) -> list[Stack]:
    """Merges equal stacks. The smallest group comes first, since it is likeliest to be at fault."""
    groups: dict[Stack, list[int]] = defaultdict(list)
    for stack in stacks:
        groups[replace(stack, ranks=())] += stack.ranks
    merged = (replace(stack, ranks=tuple(sorted(ranks))) for stack, ranks in groups.items())
    waiting = (
        RankActivity.IN_RENDEZVOUS,
        RankActivity.IN_COLLECTIVE,
        RankActivity.IN_UNRECORDED_CALL,
    )
    return sorted(
        merged, key=lambda stack: (len(stack.ranks), stack.activity in waiting, stack.ranks)
    )
