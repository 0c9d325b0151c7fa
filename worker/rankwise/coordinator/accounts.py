"""Keeps the job's history: what each attempt achieved, why it failed, and what that spent."""

from collections.abc import Iterable
from dataclasses import replace

from rankwise.coordinator.attempt import Attempt
from rankwise.coordinator.progress import ProgressTracker
from rankwise.coordinator.recovery import Recovery
from rankwise.coordinator.work import WorkLedger
from rankwise.protocol.history import PROGRESS_SECONDS, STEADY_SECONDS, History, Hold, Policy
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.verdict import Verdict


class Accounts:
    """Holds the history, and enters into it what `tracker`, `ledger` and `recovery` find."""

    def __init__(self, history: History, ledger: WorkLedger, epoch: float) -> None:
        self.history, self.ledger = history, ledger
        self.tracker, self.recovery = ProgressTracker(), Recovery(epoch)
        self.epoch = epoch  # the Unix time at which the coordinator's clock was 0

    def begin_attempt(self, number: int, revision: int, now: float) -> None:
        history = self.history
        if revision != history.revision:
            history = replace(history, streak=0, work=replace(history.work, revised_attempt=number))
        self.history = replace(history, attempt=number, revision=revision, hold=None)
        self.tracker.begin_attempt(now)
        self.ledger.begin_attempt(self.history)

    def note_sample(self, node: int, sample: ProgressSample, now: float) -> None:
        self.tracker.update(node, sample, now)
        if sample.step is not None and not self.history.has_stepped:
            self.history = replace(self.history, has_stepped=True)

    def credit_progress(self, attempt: Attempt, sample: ProgressSample, now: float) -> None:
        """Resets the back-off, and later the count of disruptions, once an attempt runs well."""
        if now - attempt.started >= PROGRESS_SECONDS:
            # This much time counts as progress by itself, since no probe may see the steps.
            self.history = replace(self.history, disruptions=0, streak=0, has_stepped=True)
        elif self.history.streak and sample.stepping >= STEADY_SECONDS:
            self.history = replace(self.history, streak=0)
        self.record_recovery(attempt, now)

    def record_recovery(self, attempt: Attempt, now: float) -> None:
        """A job is back at its first step, or at its ranks' start if it turns out to show none."""
        back_at = self.tracker.first_step_at
        shows_no_steps = attempt.participants.are_all_done or (
            now - attempt.started >= PROGRESS_SECONDS and not self.history.stepping_seconds
        )
        if back_at is None and shows_no_steps:
            back_at = attempt.started
        self.history = self.recovery.record(self.history, attempt, back_at)

    def end_attempt(self, attempt: Attempt, committed: int | None, now: float) -> None:
        """Adds the attempt's work and time. `committed` is the last step of ranks with `keep`."""
        sample, is_whole = self.tracker.combined, not attempt.is_inherited
        self.history = self.ledger.end_attempt(self.history, sample, is_whole, committed)
        self.history = self.tracker.end_attempt(self.history, now)

    def count_failure(
        self, verdict: Verdict, policy: Policy, exit_codes: Iterable[int] = ()
    ) -> str | None:
        """Spends a restart or a disruption on the verdict, or returns why it may not."""
        self.history = self.history.record(verdict)
        if reason := self.history.reason_not_to_retry(verdict, policy, exit_codes):
            return reason
        self.history = self.history.spend(verdict)
        return None

    def hold(self, reason: str, now: float) -> None:
        hold = Hold(self.history.attempt, round(self.epoch + now), reason)
        self.history = replace(self.history, hold=hold)
