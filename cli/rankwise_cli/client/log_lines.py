"""Parses one pod's log, to find the rank and the attempt that each line belongs to.

Kubernetes keeps a log as plain text, so both come from the prefixes and headings that the agent
writes. A job keeps its worker through an upgrade, so every released form must still be understood.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from rankwise.console import HEADING
from rankwise.protocol.verdict import seconds_since_epoch
from rankwise.text import plain
from rankwise_operator.api.status import Failure
from rankwise_operator.decide.pods import Pod

_AGENT_PREFIX = "[rankwise] "
_RANK_PREFIX = re.compile(r"(?:\[rankwise\] )?\[rank (\d+)\] ")
_ATTEMPT_ANNOUNCEMENT = re.compile(r"\[rankwise\] (?:starting |output of )?attempt (\d{1,10})\b")
# Ranks go on writing for a while after a failure, but not for this long.
_LATE_OUTPUT_SECONDS = 60


@dataclass(frozen=True)
class Line:
    """One line of a job's log."""

    time: datetime
    node: int
    rank: int | None  # None for a launcher's, `prepare`'s or the worker's own
    text: str  # with its prefix, and free of terminal commands


@dataclass(frozen=True)
class Filter:
    """Which lines to show. By default, those of every rank and attempt."""

    ranks: Collection[int] = ()
    attempt: int | None = None


class Reader:
    """Turns one pod's raw log into `Line`s, and keeps track of the attempt that it has reached.

    `latest` is the time of the newest line so far. After a broken connection, the caller asks for
    the log from then on, and `read` skips the lines that it has seen already.
    """

    def __init__(self, pod: Pod, failures: Iterable[Failure], wanted: Filter) -> None:
        self.latest: datetime | None = None
        self._node, self._wanted = pod.node, wanted
        self._first_attempt = pod.handover.history.attempt + 1
        self._failure_times = {
            failure.attempt: seconds_since_epoch(failure.time) for failure in failures
        }
        # stdout and stderr can overtake each other, so the ranks' output and the agent's own
        # messages each have their own current attempt.
        self._output_attempt = self._agent_attempt = 0

    def read(self, raw: Iterable[bytes]) -> Iterator[Line]:
        """Yields the new lines that pass the filter. Each raw line starts with a timestamp."""
        seen = self.latest
        for data in raw:
            stamp, _, text = data.decode(errors="backslashreplace").rstrip("\n").partition(" ")
            try:
                time = datetime.fromisoformat(stamp).astimezone(UTC)
            except ValueError:  # no timestamp, so this is an error message from the kubelet
                yield Line(
                    datetime.now(UTC), self._node, None, plain(f"{_AGENT_PREFIX}{stamp} {text}")
                )
                continue
            if seen and time <= seen:
                continue
            if not self.latest:
                self._output_attempt = self._agent_attempt = self._attempt_at(time)
            self.latest = max(self.latest or time, time)
            if line := self._take(time, plain(text)):
                yield line

    def _attempt_at(self, time: datetime) -> int:
        """Estimates the attempt of the first line, from the times of the job's failures.

        The heading may be gone, since the kubelet drops the start of a long log.
        """
        before = time.timestamp() - _LATE_OUTPUT_SECONDS
        ended = (
            attempt + 1 for attempt, end in self._failure_times.items() if end and end < before
        )
        return max([self._first_attempt, *ended])

    def _take(self, time: datetime, text: str) -> Line | None:
        """Notes any attempt that the line announces, and returns the line if it is wanted."""
        if announcement := _ATTEMPT_ANNOUNCEMENT.match(text):
            self._agent_attempt = int(announcement[1])
            if text.startswith(HEADING):
                self._output_attempt = self._agent_attempt
                return None
        attempt = self._agent_attempt if text.startswith(_AGENT_PREFIX) else self._output_attempt
        rank, wanted = int(match[1]) if (match := _RANK_PREFIX.match(text)) else None, self._wanted
        # Under a launcher, a node's ranks share one output, which may hold the wanted rank's.
        is_shared = text.startswith(f"[node {self._node}] ")
        if wanted.ranks and rank not in wanted.ranks and not is_shared:
            return None
        if rank is None and not text.startswith((_AGENT_PREFIX, f"[node {self._node}")):
            text = f"[node {self._node}] {text}"
        return Line(time, self._node, rank, text) if wanted.attempt in (None, attempt) else None
