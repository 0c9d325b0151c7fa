"""Parses one pod's log, to find the node, the rank and the attempt that each line belongs to.

Kubernetes keeps a log as plain text, so these come from the prefixes and headings that the agent
writes. A job keeps its worker through an upgrade, so every released form must still be understood.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from rankwise.console import HEADING
from rankwise.protocol.outputs import LOG_START
from rankwise.protocol.verdict import seconds_since_epoch
from rankwise.text import plain
from rankwise_operator.api.status import Failure
from rankwise_operator.decide.pods import Pod

_AGENT_PREFIX = "[rankwise] "
_RANK_PREFIX = re.compile(r"(?:\[rankwise\] )?\[rank (\d{1,10})\] ")
_NODE_PREFIX = re.compile(r"\[node (\d{1,10})(?: prepare)?\] ")
_ROLE_ANNOUNCEMENT = re.compile(
    r"\[rankwise\] pod \d+ is (?:node (?P<node>\d{1,10}) of \d+|a spare) "
    r"in attempt (?P<attempt>\d{1,10})\b"
)
_ATTEMPT_ANNOUNCEMENT = re.compile(r"\[rankwise\] (?:starting |output of )?attempt (\d{1,10})\b")
_LOG_START = re.compile(rf"{re.escape(LOG_START)}(\d{{1,10}})\b")
# Ranks go on writing for a while after a failure, but not for this long.
_LATE_OUTPUT_SECONDS = 60


@dataclass(frozen=True)
class Line:
    """One line of a job's log."""

    time: datetime
    node: int | None  # that its pod was running then, or None for a spare
    rank: int | None  # None for a launcher's, `prepare`'s or the worker's own
    text: str  # with its prefix, and free of terminal commands
    pod: int | None = None  # the index of the pod that wrote it


@dataclass(frozen=True)
class Filter:
    """Which lines to show. By default, those of every pod and attempt.

    `ranks` and `nodes` add up: a line is shown if it belongs to any of them.
    """

    ranks: Collection[int] = ()
    attempt: int | None = None
    nodes: Collection[int] = ()

    def all_nodes(self, procs: int) -> set[int]:
        """The nodes that can have written a wanted line. It is empty if any pod can."""
        return {*self.nodes, *(rank // procs for rank in self.ranks)}


class Reader:
    """Turns one pod's raw log into `Line`s, and keeps track of its attempt and its node.

    `latest` is the time of the newest line so far. After a broken connection, the caller asks for
    the log from then on, and `read` skips the lines that it has seen already.
    """

    def __init__(
        self, pod: Pod | int, failures: Iterable[Failure], wanted: Filter, procs: int
    ) -> None:
        """For a pod that is gone, `pod` is its index."""
        self.latest: datetime | None = None
        self._pod = pod.node if isinstance(pod, Pod) else pod
        self._wanted, self._procs = wanted, procs
        # A pod is the node of its own index until it announces another role.
        self._node: int | None = self._pod
        self._has_announced_role = False
        self._first_attempt = pod.handover.history.attempt + 1 if isinstance(pod, Pod) else 0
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
                text = plain(f"{_AGENT_PREFIX}{stamp} {text}")
                yield Line(datetime.now(UTC), self._node, None, text, self._pod)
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
        """Notes any attempt or role that the line announces, and returns it if it is wanted."""
        if start := _LOG_START.match(text):
            self._output_attempt = self._agent_attempt = int(start[1])
            return None
        if role := _ROLE_ANNOUNCEMENT.match(text):
            self._node = int(role["node"]) if role["node"] else None
            self._agent_attempt, self._has_announced_role = int(role["attempt"]), True
        elif announcement := _ATTEMPT_ANNOUNCEMENT.match(text):
            self._agent_attempt = int(announcement[1])
            if text.startswith(HEADING):
                self._output_attempt = self._agent_attempt
                return None
        is_agents = text.startswith(_AGENT_PREFIX)
        rank, node = self._origin(text)
        if not (is_agents or self._has_announced_role):
            self._node = node  # the announcement may be gone with the start of the log
        attempt = self._agent_attempt if is_agents else self._output_attempt
        if self._wanted.attempt not in (None, attempt) or not self._is_wanted(rank, node, text):
            return None
        if rank is None and not is_agents and not _NODE_PREFIX.match(text):
            text = f"[pod {self._pod}] {text}" if node is None else f"[node {node}] {text}"
        return Line(time, node, rank, text, self._pod)

    def _origin(self, text: str) -> tuple[int | None, int | None]:
        """A line's rank and node. Its prefix wins, since output can overtake an announcement."""
        if prefix := _RANK_PREFIX.match(text):
            return int(prefix[1]), int(prefix[1]) // self._procs
        return None, int(prefix[1]) if (prefix := _NODE_PREFIX.match(text)) else self._node

    def _is_wanted(self, rank: int | None, node: int | None, text: str) -> bool:
        wanted = self._wanted
        if not (wanted.ranks or wanted.nodes) or rank in wanted.ranks or node in wanted.nodes:
            return True
        # Under a launcher, a node's ranks share one output, which may hold the wanted rank's.
        return text.startswith(f"[node {node}] ") and node in wanted.all_nodes(self._procs)
