"""One step that is being timed: its waits, and whether they are all the waits that it had."""

import contextlib
import os
import sys
import threading
import zlib
from collections.abc import Callable
from typing import Any

from rankwise.splits.clocks import Clock, starved_seconds
from rankwise.splits.window import StepTimes

LOADER, PEERS = "loader", "peers"
MAX_MARKS = 4000
_C10D = "torch.distributed.distributed_c10d"


class TimedStep:
    """Collects marks from one optimizer step to the next. The hooks call `begin` and `end`.

    Only the outermost of nested waits counts. Once `is_void`, it makes no more marks and gives no
    result.
    """

    def __init__(self, clock: Clock, tensors: int, is_capturing: Callable[[], bool]) -> None:
        """`tensors` is the number of the optimizer's parameters."""
        self.clock, self.is_void = clock, False
        self.seen_groups: set[str] = set()  # the names of those whose waits the hooks can see
        self.stages: set[int] = set()  # its rank in each group in which it sends or receives
        self.has_side_collective = self.has_joined_side_stream = False
        self._tensors, self._is_capturing = tensors, is_capturing
        self._thread, self._calls = threading.get_ident(), _calls_by_group()
        self._pid = os.getpid()  # a DataLoader's worker may be forked with the hooks in place
        self._waits: list[tuple[str, Any, Any]] = []
        self._open: tuple[str, Any, float] | None = None  # with the starved time at its start
        self._starved = -starved_seconds()
        self._start = self._end = self._mark()

    @property
    def marks(self) -> int:
        return 2 * len(self._waits) + 2

    @property
    def is_own_thread(self) -> bool:
        """Whether the step waits for this thread. On a GPU, `backward` has a thread of its own."""
        is_in_backward = sys.modules["torch._C"]._current_graph_task_id() != -1
        is_own = is_in_backward or threading.get_ident() == self._thread
        return is_own and os.getpid() == self._pid

    @property
    def can_be_read(self) -> bool:
        return self.is_void or self.clock.has_reached(self._end)

    def begin(self, kind: str) -> bool:
        """Returns whether a wait has begun, which `end` must then end."""
        if self._open or self.is_void or not self.is_own_thread:
            return False
        self._open = kind, self._mark(), self._starved_among(kind)
        return True

    def end(self) -> None:
        if self._open:
            (kind, start, starved), self._open = self._open, None
            self._starved -= self._starved_among(kind) - starved
            self._waits.append((kind, start, self._mark()))

    def finish(self) -> None:
        self._end = self._mark()
        self._starved += starved_seconds()
        calls = _calls_by_group()
        used = {name for name, count in calls.items() if count != self._calls.get(name)}
        # Collectives that are called from C++, as DTensor's are, wait where no hook sees it.
        has_unseen_waits = bool(used - self.seen_groups) or (
            self.has_side_collective and not self.has_joined_side_stream
        )
        is_alone = any(group.size() > 1 for group in _groups()) and not self.seen_groups
        has_changed_thread = threading.get_ident() != self._thread
        self.is_void |= has_unseen_waits or is_alone or has_changed_thread or bool(self._open)

    def read(self) -> StepTimes | None:
        """Call it once `can_be_read`."""
        if self.is_void:
            return None
        seconds, waited = self.clock.seconds, {LOADER: 0.0, PEERS: 0.0}
        for kind, start, end in self._waits:
            waited[kind] += seconds(start, end)
        return StepTimes(
            work=seconds(self._start, self._end) - waited[LOADER] - waited[PEERS],
            loader=waited[LOADER],
            peers=waited[PEERS],
            starved=self._starved,
            is_on_gpu=self.clock.stream is not None,
            batches=sum(kind == LOADER for kind, _, _ in self._waits),
            role=zlib.crc32(str((self._tensors, sorted(self.stages))).encode()),
        )

    def _mark(self) -> Any:
        # An event that is recorded during a capture would become part of the graph.
        self.is_void |= self.marks > MAX_MARKS or self._is_capturing()
        return None if self.is_void else self.clock.mark()

    def _starved_among(self, kind: str) -> float:
        """For leaving out the time without a CPU that falls into a wait for peers."""
        return starved_seconds() if kind == PEERS and self.clock.stream is None else 0.0


def has_custom_groups() -> bool:
    """Whether a process group is written in Python. PyTorch would take a hook for its method."""
    return any(type(group) is not sys.modules[_C10D].ProcessGroup for group in _groups())


def _groups() -> dict[Any, str]:
    return dict(sys.modules[_C10D]._world.pg_names)


def _calls_by_group() -> dict[str, int]:
    """How many collectives each group of several ranks has had."""
    calls = {}
    for group, name in _groups().items():
        with contextlib.suppress(RuntimeError):  # a backend that does not count them
            if group.size() > 1:
                backends = map(group._get_backend, group._device_types)
                calls[name] = sum(one._get_sequence_number_for_group() for one in backends)
    return calls
