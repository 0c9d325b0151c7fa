"""The time from a failure to the next attempt: how long to wait, and how long it took."""

from rankwise.coordinator.attempt import Attempt
from rankwise.protocol.history import History
from rankwise.protocol.verdict import seconds_since_epoch
from rankwise.text import count


class Recovery:
    """Remembers when the latest failure happened, and until when the next attempt must wait."""

    def __init__(self, epoch: float) -> None:
        """`epoch` is the Unix time at which the coordinator's clock was 0."""
        self._epoch = epoch
        self.failed_at: float | None = None  # None if only an earlier coordinator saw the failure

    def note_failure(self, attempt: Attempt, now: float) -> None:
        is_unknown = attempt.interrupted_at is None and not attempt.is_inherited
        self.failed_at = now if is_unknown else attempt.interrupted_at

    def may_restart(self, history: History, now: float) -> bool:
        return now >= self._backoff_ends(history)

    def reason_to_wait(self, history: History) -> str:
        streak = count(history.streak, "failure")
        return f"backing off for {history.backoff} s after {streak} in quick succession"

    def record(self, history: History, attempt: Attempt, back_at: float | None) -> History:
        """Adds to the last verdict whether this attempt is warm, and how soon the job was back.

        `back_at` is None while it is not back yet.
        """
        participants = attempt.participants
        if (
            attempt.is_inherited
            or not history.failure_to_recover_from
            or not participants.have_all_answered
        ):
            return history
        failed_at = self._failure_time(history)
        seconds = None if back_at is None else round(max(back_at - failed_at, 0), 2)
        return history.recover(seconds, warm=not participants.cold)

    def _backoff_ends(self, history: History) -> float:
        return self._failure_time(history) + history.backoff if history.backoff else 0.0

    def _failure_time(self, history: History) -> float:
        """On this coordinator's clock, where a failure from before its start is negative."""
        if self.failed_at is not None:
            return self.failed_at
        stamp = seconds_since_epoch(history.last_failure.time) if history.last_failure else None
        return min(stamp - self._epoch, 0) if stamp else 0.0
