"""How many steps to leave between two snapshots."""

import collections
import math
import statistics
from collections.abc import Collection

from rankwise.protocol.snapshots import RoundResult
from rankwise.protocol.timing import SNAPSHOT_SHARE

# Copies between nodes may use the network for this share of the time. Collectives need it too.
COPY_SHARE = 0.25
# Each round costs the coordinator two messages for each node.
MIN_PERIOD_SECONDS, NODES_PER_SECOND = 0.03, 500
# What a round costs a rank beyond its pause: its other thread and its agent wake up for messages.
MESSAGES_SECONDS = 0.003
MAX_LEAD_SECONDS = 2.0
_KEPT_ROUNDS = 5


class Pace:
    """Works out the step of the next snapshot from what the latest ones have cost."""

    def __init__(self, nodes: int) -> None:
        self.backup_seconds = 0.0  # what a spare's latest copy took, which no round waits for
        self._min_period = max(MIN_PERIOD_SECONDS, nodes / NODES_PER_SECOND)
        self._periods: collections.deque[float] = collections.deque(maxlen=_KEPT_ROUNDS)
        self._step_times: collections.deque[float] = collections.deque(maxlen=_KEPT_ROUNDS)
        # An order names a step this far ahead of the ranks, so that it arrives in time.
        self._lead, self._hits = 1, 0

    def next_step(self, last_snapshot: int | None, current: int) -> int:
        soonest = current + self._lead
        if last_snapshot is None or not self._periods:
            return soonest
        interval = math.ceil(statistics.median_low(self._periods) / self._step_seconds)
        return max(last_snapshot + interval, soonest)

    def note_taken(self, results: Collection[RoundResult]) -> None:
        """The slowest node counts, since all ranks wait for it at their next collective."""
        for_pause = (max(result.pause for result in results) + MESSAGES_SECONDS) / SNAPSHOT_SHARE
        for_copy = max(self.backup_seconds, *(one.copy_seconds for one in results)) / COPY_SHARE
        self._periods.append(max(for_pause, for_copy, self._min_period))
        self._step_times.append(min(result.step_seconds for result in results))
        self._hits += 1
        if self._hits % _KEPT_ROUNDS == 0:
            self._lead = math.ceil(self._lead / 2)

    def note_missed(self) -> None:
        limit = math.ceil(MAX_LEAD_SECONDS / self._step_seconds)
        self._lead, self._hits = min(2 * self._lead, max(limit, 2)), 0

    @property
    def _step_seconds(self) -> float:
        return max(statistics.median_low(self._step_times or [0]), 1e-5)
