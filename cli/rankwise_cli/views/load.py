"""The table of where each rank's time goes, and of each GPU's use, memory and temperature."""

import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rich.console import RenderableType
from rich.text import Text

from rankwise.protocol.readings import GpuReading
from rankwise.protocol.timings import TimeSplit
from rankwise_cli.client.snapshot import Node
from rankwise_cli.views.terminal import indented, rows

MAX_ROWS, MAX_ODD_ROWS = 16, 6
BAR_WIDTH = 12
CPU_THROTTLED = 0.25  # below this share of periods, a pod only brushes its limit
# Each part of a step has its own mark, so the bar reads without colour.
_PARTS = (("work", "█", "green"), ("loader", "▒", "yellow"), ("peers", "·", "blue"))
_LONGEST_SECONDS = 1e6  # a job can forge its times

_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True)
class _Row:
    """A rank with its GPU. Where they do not pair up, each has a row of its own."""

    label: str
    seconds: tuple[float, ...] = ()  # for each of `_PARTS`
    gpu: GpuReading | None = None
    notes: tuple[str, ...] = ()

    @property
    def oddness(self) -> tuple[bool, int, float]:
        return "slow" in self.notes, len(self.notes), sum(self.seconds[:2])


def view(nodes: Sequence[Node], slow_ranks: Collection[int]) -> Iterator[RenderableType]:
    """Every row, or for a large job their median and the worst few."""
    found = shown = [row for node in nodes for row in _rows(node, slow_ranks)]
    if not found:
        return
    if len(found) > MAX_ROWS:
        worst = sorted(found, key=lambda row: row.oddness, reverse=True)[:MAX_ODD_ROWS]
        shown = [_median(found), *worst]
    has_times, has_gpus = any(row.seconds for row in shown), any(row.gpu for row in shown)
    legend = (Text.assemble((mark, style), f" {name}") for name, mark, style in _PARTS)
    yield Text("  ").join(
        [Text("Time of a step", "bold"), *legend] if has_times else [Text("GPUs", "bold")]
    )
    headings = [""]
    headings += ["", *(name for name, _, _ in _PARTS)] if has_times else []
    headings += ["GPU", "memory", "temp"] if has_gpus else []
    table = [[Text(heading, "dim") for heading in headings]]
    for row in shown:
        cells = [Text(row.label)]
        cells += _time_cells(row.seconds) if has_times else []
        cells += _gpu_cells(row.gpu) if has_gpus else []
        cells[-1].append("".join(f"  {note}" for note in row.notes), "red")
        table.append(cells)
    yield rows(table)
    if shown is not found:
        note = f"the worst {MAX_ODD_ROWS} of {len(found):,}; -o json has them all"
        yield indented(Text(note, "dim"))


def _rows(node: Node, slow_ranks: Collection[int]) -> Iterator[_Row]:
    splits, gpus = {split.rank: split for split in node.times}, node.gpu_readings
    are_paired = len(gpus) == len(node.ranks)
    cpu = ("CPU limit",) if (node.cpu_throttled or 0) >= CPU_THROTTLED else ()
    for local_rank in range(len(node.ranks)):
        rank = node.index * len(node.ranks) + local_rank
        split, gpu = splits.get(rank), gpus[local_rank] if are_paired else None
        if split or gpu:
            notes = ("slow",) * (rank in slow_ranks) + _gpu_notes(gpu) + cpu
            yield _Row(f"rank {rank}", _seconds(split), gpu, notes)
    for number, gpu in enumerate(() if are_paired else gpus):
        yield _Row(f"node {node.index} GPU {number}", gpu=gpu, notes=_gpu_notes(gpu))


def _seconds(split: TimeSplit | None) -> tuple[float, ...]:
    parts = (split.work, split.loader, split.peers) if split else ()
    return tuple(min(max(part, 0), _LONGEST_SECONDS) for part in parts)


def _gpu_notes(gpu: GpuReading | None) -> tuple[str, ...]:
    return ("hot",) * gpu.is_hot + ("throttled",) * gpu.is_throttled if gpu else ()


def _middle(values: Iterable[_Number | None]) -> _Number | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None


def _median(found: Sequence[_Row]) -> _Row:
    parts = zip(*(row.seconds for row in found if row.seconds), strict=True)
    gpus = [row.gpu for row in found if row.gpu]
    gpu = GpuReading(
        _middle(gpu.use for gpu in gpus),
        _middle(gpu.memory_bytes for gpu in gpus),
        _middle(gpu.total_memory_bytes for gpu in gpus),
        _middle(gpu.celsius for gpu in gpus),
    )
    return _Row("median", tuple(map(statistics.median_low, parts)), gpu if gpus else None)


def _time_cells(seconds: Sequence[float]) -> list[Text]:
    if not (total := sum(seconds)):
        return [Text() for _ in range(1 + len(_PARTS))]
    edges = [round(BAR_WIDTH * end / total) for end in itertools.accumulate(seconds, initial=0)]
    bar = (
        (mark * (end - start), style)
        for (_, mark, style), (start, end) in zip(_PARTS, itertools.pairwise(edges), strict=True)
    )
    # One unit for the whole row, so that its parts can be compared.
    scale, unit = (1, "s") if total >= 10 else (1000, "ms")
    decimals = int(total * scale < 100)
    return [Text.assemble(*bar), *(Text(f"{part * scale:.{decimals}f}{unit}") for part in seconds)]


def _gpu_cells(gpu: GpuReading | None) -> list[Text]:
    if not gpu:
        return [Text(), Text(), Text()]
    used, total = gpu.memory_bytes, gpu.total_memory_bytes
    return [
        Text("-" if gpu.use is None else f"{min(max(gpu.use, 0), 1):.0%}"),
        Text("-" if used is None or not total else f"{used / 2**30:.0f}/{total / 2**30:.0f}GiB"),
        Text("-" if gpu.celsius is None else f"{gpu.celsius}°C"),
    ]
