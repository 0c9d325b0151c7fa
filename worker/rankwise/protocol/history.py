"""A job's counts and verdicts, and the policy that limits them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rankwise.protocol.verdict import Cause, Verdict

KEPT_FAILURES = 10
# An attempt that lasts this long has made progress, so disruptions before it are forgiven.
PROGRESS_SECONDS = 300


@dataclass(frozen=True)
class Policy:
    max_restarts: int = 3
    max_disruptions: int = 10
    stop_grace_seconds: int = 5
    hang_timeout_seconds: int | None = None


@dataclass(frozen=True)
class History:
    attempt: int = -1  # the latest that was started
    restarts: int = 0
    disruptions: int = 0
    failures: tuple[Verdict, ...] = ()  # only the latest keeps its traceback
    running_seconds: float = 0.0  # from the first attempt's start to the latest verdict
    stepping_seconds: float = 0.0

    @property
    def last_failure(self) -> Verdict | None:
        return self.failures[-1] if self.failures else None

    @property
    def is_open(self) -> bool:
        """Whether the latest attempt has no verdict yet, so that its ranks may be alive."""
        return self.attempt > (self.last_failure.attempt if self.last_failure else -1)

    def brief(self) -> "History":
        return replace(self, failures=_without_tracebacks(self.failures[-1:]))

    def merge(self, other: "History") -> "History":
        """The counts of whichever copy is further along, with the verdicts of both."""
        newest = max(
            self,
            other,
            key=lambda it: (it.attempt, not it.is_open, -it.disruptions, it.running_seconds),
        )
        copies = sorted(other.failures + self.failures, key=lambda it: bool(it.traceback))
        by_attempt = {verdict.attempt: verdict for verdict in copies}
        failures = [by_attempt[attempt] for attempt in sorted(by_attempt)]
        del failures[1 : 1 - KEPT_FAILURES]
        return replace(newest, failures=(*_without_tracebacks(failures[:-1]), *failures[-1:]))

    def record(self, verdict: Verdict) -> "History":
        """With a verdict on the open attempt, or else on the one that it kept from starting."""
        verdict = replace(verdict, attempt=self.attempt if self.is_open else self.attempt + 1)
        return self.merge(History(failures=(verdict,)))

    def objection_to_retry(self, verdict: Verdict, policy: Policy) -> str | None:
        if verdict.cause == Cause.SETUP:
            return "the job cannot start"
        if verdict.is_disruption:
            if self.disruptions >= policy.max_disruptions:
                return f"too many disruptions (maxDisruptions is {policy.max_disruptions})"
        elif self.restarts >= policy.max_restarts:
            return f"no restarts left (maxRestarts is {policy.max_restarts})"
        return None

    def spend(self, verdict: Verdict) -> "History":
        if verdict.is_disruption:
            return replace(self, disruptions=self.disruptions + 1)
        return replace(self, restarts=self.restarts + 1)


def _without_tracebacks(failures: Iterable[Verdict]) -> tuple[Verdict, ...]:
    return tuple(replace(it, traceback=None) if it.traceback else it for it in failures)
