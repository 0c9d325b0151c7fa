"""Reads one pod's log: whose each line is, and of which attempt."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from rankwise.console import HEADING
from rankwise.protocol.verdict import seconds_since_epoch
from rankwise.text import plain
from rankwise_operator.api.status import Failure
from rankwise_operator.decide.pods import Pod

_OURS = "[rankwise] "
_RANK = re.compile(r"(?:\[rankwise\] )?\[rank (\d+)\] ")
_MENTION = re.compile(r"\[rankwise\] (?:starting |output of )?attempt (\d{1,10})\b")
# Longer than ranks go on writing after a failure.
_AFTERMATH_SECONDS = 60


@dataclass(frozen=True)
class Line:
    time: datetime
    node: int
    rank: int | None  # None for a launcher's, `prepare`'s or the worker's own
    text: str  # with its prefix, and free of terminal commands


@dataclass(frozen=True)
class Filter:
    ranks: Collection[int] = ()
    attempt: int | None = None


class Reader:
    """Can be given overlapping parts of the log, and yields each line once."""

    def __init__(self, pod: Pod, failures: Iterable[Failure], wanted: Filter) -> None:
        self.latest: datetime | None = None
        self._node, self._wanted = pod.node, wanted
        self._first = pod.handover.history.attempt + 1
        self._ends = {it.attempt: seconds_since_epoch(it.time) for it in failures}
        # The two streams overtake each other, so the ranks' lines and the worker's are kept apart.
        self._of_output = self._of_worker = 0

    def read(self, raw: Iterable[bytes]) -> Iterator[Line]:
        seen = self.latest
        for data in raw:
            stamp, _, text = data.decode(errors="backslashreplace").rstrip("\n").partition(" ")
            try:
                time = datetime.fromisoformat(stamp).astimezone(UTC)
            except ValueError:  # the kubelet's own complaint
                yield Line(datetime.now(UTC), self._node, None, plain(f"{_OURS}{stamp} {text}"))
                continue
            if seen and time <= seen:
                continue
            if not self.latest:
                self._of_output = self._of_worker = self._attempt_at(time)
            self.latest = max(self.latest or time, time)
            if line := self._take(time, plain(text)):
                yield line

    def _attempt_at(self, time: datetime) -> int:
        """For the first line, since the kubelet drops the start of a long log."""
        before = time.timestamp() - _AFTERMATH_SECONDS
        ended = (attempt + 1 for attempt, end in self._ends.items() if end and end < before)
        return max([self._first, *ended])

    def _take(self, time: datetime, text: str) -> Line | None:
        if mention := _MENTION.match(text):
            self._of_worker = int(mention[1])
            if text.startswith(HEADING):
                self._of_output = self._of_worker
                return None
        attempt = self._of_worker if text.startswith(_OURS) else self._of_output
        rank, wanted = int(match[1]) if (match := _RANK.match(text)) else None, self._wanted
        # Behind a launcher, a node's ranks share their output.
        is_shared = text.startswith(f"[node {self._node}] ")
        if wanted.ranks and rank not in wanted.ranks and not is_shared:
            return None
        if rank is None and not text.startswith((_OURS, f"[node {self._node}")):
            text = f"[node {self._node}] {text}"
        return Line(time, self._node, rank, text) if wanted.attempt in (None, attempt) else None
