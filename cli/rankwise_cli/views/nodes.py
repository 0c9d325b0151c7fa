"""The grid of nodes and ranks. Each state has its own mark, so it reads without colour."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from rankwise.text import clip, count
from rankwise_cli.client import snapshot
from rankwise_cli.client.snapshot import STATES, Node, Spare
from rankwise_cli.views.terminal import indented, ranges, rows, words

MAX_ROWS, MAX_ODD_ROWS = 16, 6
MAP_WIDTH, MAX_MARKS = 64, 16
_MARKS = {
    snapshot.RUNNING: ("●", "green"),
    snapshot.WAITING: ("○", "yellow"),
    snapshot.STILL: ("!", "bold red"),
    snapshot.FAILED: ("x", "bold red"),
    snapshot.LOST: ("?", "bold red"),
    snapshot.STARTING: ("·", "yellow"),
    snapshot.DONE: ("■", "green"),
    snapshot.STOPPED: ("-", "dim"),
}
_SPARE_STYLES = {snapshot.READY: "green", snapshot.LOST: "bold red"}


def view(nodes: Sequence[Node]) -> Iterator[RenderableType]:
    """A row for each node, or for a large job a map, and rows for the unusual nodes."""
    tally = collections.Counter(state for node in nodes for state in node.ranks)
    legend = (_marks([state]) + f" {tally[state]} {state}" for state in STATES if state in tally)
    yield Text("  ").join([Text("Ranks", "bold"), *legend])
    if len(nodes) <= MAX_ROWS:
        yield rows(map(_row, nodes))
        return
    yield from _map(nodes)
    usual = collections.Counter(node.state for node in nodes).most_common(1)[0][0]
    odd = sorted(
        (node for node in nodes if node.state != usual), key=lambda node: STATES.index(node.state)
    )
    if odd:
        yield rows(map(_row, odd[:MAX_ODD_ROWS]))
    if more := odd[MAX_ODD_ROWS:]:
        yield indented(
            Text(f"and {ranges(node.index for node in more)}; -o json has every node", "dim")
        )


def spares(pods: Sequence[Spare], title: str) -> Iterator[RenderableType]:
    """A row for each pod that runs no node. Of many, those that are not ready come first."""
    if not pods:
        return
    tally = collections.Counter(pod.state for pod in pods)
    summary = ", ".join(f"{number} {state}" for state, number in tally.items())
    yield Text.assemble((title, "bold"), "  ", summary)
    if len(pods) > MAX_ODD_ROWS:
        pods = sorted(pods, key=lambda pod: pod.state == snapshot.READY)
    yield rows(
        [
            Text(f"pod {pod.pod_index}"),
            Text(pod.state, _SPARE_STYLES.get(pod.state, "yellow")),
            words(clip(pod.machine or "no machine", 28)),
            words(_gpus(pod.gpus), "dim"),
        ]
        for pod in pods[:MAX_ODD_ROWS]
    )
    if more := pods[MAX_ODD_ROWS:]:
        yield indented(Text(f"and {len(more)} more; -o json has every pod", "dim"))


def _map(nodes: Sequence[Node]) -> Iterator[RenderableType]:
    """A grid with one mark for each node or run of nodes, which shows its worst state."""
    each = math.ceil(len(nodes) / (MAP_WIDTH * MAX_ROWS))
    cells = [
        _worst(node.state for node in nodes[start : start + each])
        for start in range(0, len(nodes), each)
    ]
    yield rows(
        (Text(f"{start * each:>4}", "dim"), _marks(cells[start : start + MAP_WIDTH]))
        for start in range(0, len(cells), MAP_WIDTH)
    )
    gpus = _gpus(gpu for node in nodes for gpu in node.gpus)
    yield indented(words(f"a mark is {count(each, 'node')}; {gpus or 'no GPUs'}", "dim"))


def _row(node: Node) -> list[Text]:
    size = len(node.ranks)
    each, first = math.ceil(size / MAX_MARKS), node.index * size
    moved = "" if node.pod_index == node.index else f" (pod {node.pod_index})"
    return [
        Text.assemble(f"node {node.index}", (moved, "dim")),
        _marks(_worst(node.ranks[start : start + each]) for start in range(0, size, each)),
        Text(ranges(range(first, first + size)), "dim"),
        words(clip(node.machine or "no machine", 28)),
        words(_gpus(node.gpus), "dim"),
    ]


def _worst(states: Iterable[str]) -> str:
    return min(states, key=STATES.index)


def _marks(states: Iterable[str]) -> Text:
    return Text.assemble(*(_MARKS[state] for state in states))


def _gpus(names: Iterable[str]) -> str:
    """Counts GPUs by model, without the UUID in which a name may end."""
    models = collections.Counter(name.partition(",")[0].removeprefix("NVIDIA ") for name in names)
    return ", ".join(f"{number} x {model}" for model, number in models.items())
