"""`rankwise stacks`."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from rankwise.protocol.queries import Stack
from rankwise.protocol.rank_state import RankActivity
from rankwise_cli.views.terminal import ranges, words

_DOING = {
    RankActivity.UNPROBED: "without a probe, so there is no stack",
    RankActivity.HOLDS_GIL: "holding the GIL, or starved",
    RankActivity.STOPPED: "stopped by a signal",
    RankActivity.IN_BUILD_LOCK: "waiting for a build lock",
    RankActivity.IN_RENDEZVOUS: "waiting for peers to join",
    RankActivity.IN_COLLECTIVE: "waiting for peers",
    RankActivity.IN_UNRECORDED_CALL: "waiting for peers",
    RankActivity.EXITED: "exited",
}


def view(stacks: Sequence[Stack], world_size: int) -> RenderableType:
    """Each group of ranks with its stack. The first group, the smallest, is highlighted."""
    parts = []
    if silent := set(range(world_size)).difference(*(stack.ranks for stack in stacks)):
        parts += [Text(f"{_who(sorted(silent))}: no answer", "bold red"), Text()]
    for stack in stacks:
        is_odd = stack is stacks[0] and len(stacks) > 1
        title = words(_who(stack.ranks), "bold red" if is_odd else "bold")
        title += words(f" at {stack.location}" if stack.location else "", "cyan")
        title += f": {_DOING[stack.activity]}" if stack.activity in _DOING else ""
        frames = (stack.text or "").partition("\n")[2]
        parts += [title, *([words(frames)] if frames else []), Text()]
    return Group(*parts[:-1])


def _who(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"{len(ranks)} ranks ({ranges(ranks)})"
