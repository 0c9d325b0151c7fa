"""The time from a failure to the next attempt: how long to wait, and how long it took."""

import math
from dataclasses import dataclass

from rankwise.coordinator.attempt import Attempt
from rankwise.protocol.history import History
from rankwise.protocol.verdict import seconds_since_epoch


@dataclass
class Recovery:
    epoch: float  # the date at which the coordinator's clock began
    failed_at: float | None = None  # unless an earlier coordinator saw the failure

    def restart_at(self, history: History) -> float:
        return self._began(history) + history.backoff if history.backoff else -math.inf

    def note(self, history: History, attempt: Attempt, first_step: float | None) -> History:
        """Until the attempt's first step, or if it has none, its start is what counts."""
        if not history.last_failure or len(attempt.begun) < len(attempt.members):
            return history
        seconds = (first_step or attempt.started) - self._began(history)
        return history.recover(round(max(seconds, 0), 2), warm=not attempt.cold)

    def _began(self, history: History) -> float:
        if self.failed_at is not None:
            return self.failed_at
        stamp = history.last_failure.time if history.last_failure else ""
        return min((seconds_since_epoch(stamp) or math.inf) - self.epoch, 0)
