"""Collects what the test job's log says: the ranks' records, and the agents' own remarks."""

import collections
import contextlib
import re
import typing
from dataclasses import dataclass, field

from rankwise.protocol import codec
from rankwise.text import one_line
from rankwise_cli.doctor.benchmark.records import (
    PREFIX,
    AllReduce,
    Matmul,
    Network,
    Placement,
    Record,
    SumCheck,
    Waiting,
)

TAIL_LINES, NCCL_WARNINGS, LINE_BYTES = 15, 5, 500

_KINDS = {kind.KIND: kind for kind in typing.get_args(Record)}
_RECORD = re.compile(rf"\[rank \d+\] {PREFIX}(\S+) (.*)")
_STANDBYS_SETTLED = re.compile(
    r"\[rankwise\] node (\d{1,9}) (?:is ready for a warm restart|has no standbys)"
)
_COLD_START = re.compile(r"\[rankwise\] (?:node \d+ starts|rank \d+ starts over,) cold: (.*)")
_NCCL_WARNING = re.compile(r"\[rank \d+\] (NCCL WARN .*)")
_WARNING = re.compile(r"\[rankwise\] warning: (.*)")


@dataclass
class Observations:
    """Everything read from the log so far. Reading a line twice changes only `tail`."""

    placements: dict[int, Placement] = field(default_factory=dict)  # these four are by rank
    sums: dict[int, SumCheck] = field(default_factory=dict)
    matmuls: dict[int, Matmul] = field(default_factory=dict)
    networks: dict[int, Network] = field(default_factory=dict)
    all_reduces: dict[tuple[str, tuple[int, ...]], AllReduce] = field(default_factory=dict)
    start_port: int | None = None
    settled_nodes: set[int] = field(default_factory=set)  # with standbys loaded, or none to come
    cold_reasons: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)  # from the nodes' preflight
    nccl_warnings: dict[str, str] = field(default_factory=dict)  # each with its first whole line
    tail: collections.deque[str] = field(
        default_factory=lambda: collections.deque(maxlen=TAIL_LINES)
    )

    def read(self, line: str) -> None:
        if match := _RECORD.match(line):
            with contextlib.suppress(KeyError, ValueError):  # other output may have run into it
                self.add(codec.loads(_KINDS[match[1]], match[2]))
            return
        line = one_line(line, LINE_BYTES)
        self.tail.append(line)
        if match := _STANDBYS_SETTLED.match(line):
            self.settled_nodes.add(int(match[1]))
        elif match := _COLD_START.match(line):
            self.cold_reasons.add(match[1])
        elif match := _WARNING.match(line):
            self.warnings.add(match[1])
        elif (match := _NCCL_WARNING.match(line)) and len(self.nccl_warnings) < NCCL_WARNINGS:
            self.nccl_warnings.setdefault(match[1], line)

    def add(self, record: Record) -> None:
        match record:
            case Placement():
                self.placements[record.rank] = record
            case SumCheck():
                self.sums[record.rank] = record
            case Matmul():
                self.matmuls[record.rank] = record
            case Network():
                self.networks[record.rank] = record
            case AllReduce() if record.seconds > 0 and record.ranks > 1:
                self.all_reduces[record.scope, record.members] = record
            case Waiting():
                self.start_port = record.port

    def bandwidths(self, scope: str) -> dict[tuple[int, ...], float]:
        """The bus bandwidth of each group of that scope, by its members."""
        timings = (timing for timing in self.all_reduces.values() if timing.scope == scope)
        return dict(sorted((timing.members, timing.bus_bandwidth) for timing in timings))
