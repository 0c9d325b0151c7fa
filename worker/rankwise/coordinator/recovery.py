"""The time from a failure to the next attempt: how long to wait, and how long it took."""

import math
from dataclasses import dataclass

from rankwise.coordinator.attempt import Attempt
from rankwise.protocol.history import History, Policy
from rankwise.protocol.messages import Predecessor
from rankwise.protocol.timing import fence_seconds
from rankwise.protocol.verdict import seconds_since_epoch
from rankwise.text import count


@dataclass
class Recovery:
    epoch: float  # the date at which the coordinator's clock began
    failed_at: float | None = None  # unless an earlier coordinator saw the failure
    _fenced_until: float = -math.inf

    def take_over(self, predecessor: Predecessor | None, policy: Policy, now: float) -> None:
        """A node 0 that was cut off may have started an attempt of which nobody else has heard."""
        if predecessor and not predecessor.gone:
            self._fenced_until = now + fence_seconds(policy.stop_grace_seconds)

    def restart_at(self, history: History) -> float:
        backoff_ends = self._began(history) + history.backoff if history.backoff else -math.inf
        return max(backoff_ends, self._fenced_until)

    def reason_to_wait(self, history: History) -> str:
        if self.restart_at(history) == self._fenced_until:
            return "waiting until node 0's former pod can have no ranks left"
        streak = count(history.streak, "failure")
        return f"backing off for {history.backoff} s after {streak} in quick succession"

    def note(self, history: History, attempt: Attempt, first_step: float | None) -> History:
        """Until the attempt's first step, or if it has none, its start is what counts."""
        if not history.setback or len(attempt.begun) < len(attempt.members):
            return history
        seconds = (first_step or attempt.started) - self._began(history)
        return history.recover(round(max(seconds, 0), 2), warm=not attempt.cold)

    def _began(self, history: History) -> float:
        if self.failed_at is not None:
            return self.failed_at
        stamp = history.last_failure.time if history.last_failure else ""
        return min((seconds_since_epoch(stamp) or math.inf) - self.epoch, 0)
