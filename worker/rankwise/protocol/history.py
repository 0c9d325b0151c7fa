"""A job's counts and verdicts, and the policy that limits them."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rankwise.protocol.timing import BACKOFF_SECONDS
from rankwise.protocol.verdict import Cause, Verdict

KEPT_FAILURES = 10
# An attempt that lasts this long has made progress, so disruptions before it are forgiven.
PROGRESS_SECONDS = 300
# A failure is a quick repeat unless its attempt took steps for this long, or made progress.
STEADY_SECONDS = 5
# So many failures in a row on one machine make it suspect, if their cause may be hardware.
SUSPECT_FAILURES = 3
_MAY_BE_HARDWARE = (Cause.EXCEPTION, Cause.EXIT_CODE, Cause.SIGNAL, Cause.HANG, Cause.NODE_LOST)


@dataclass(frozen=True)
class Policy:
    max_restarts: int = 3
    max_disruptions: int = 10
    stop_grace_seconds: int = 5
    hang_timeout_seconds: int | None = None
    fail_on_exit_codes: tuple[int, ...] = ()
    warm_restart: bool = True


@dataclass(frozen=True)
class History:
    attempt: int = -1  # the latest that was started
    restarts: int = 0
    disruptions: int = 0
    failures: tuple[Verdict, ...] = ()  # only the latest keeps its traceback
    running_seconds: float = 0.0  # from the first attempt's start to the latest verdict
    stepping_seconds: float = 0.0
    streak: int = 0  # of failures, each a quick repeat of the one before
    has_stepped: bool = False  # so there may be a checkpoint
    suspended: int = -1  # the latest attempt as of the job's last suspension

    @property
    def last_failure(self) -> Verdict | None:
        return self.failures[-1] if self.failures else None

    @property
    def is_open(self) -> bool:
        """Whether the latest attempt has not ended yet, so that its ranks may be alive."""
        failed = self.last_failure.attempt if self.last_failure else -1
        return self.attempt > max(failed, self.suspended)

    @property
    def setback(self) -> Verdict | None:
        """The failure that the job is getting over: its last, unless it was suspended since."""
        last = self.last_failure
        return last if last and last.attempt > self.suspended else None

    @property
    def backoff(self) -> int:
        """The least time from the last failure to the next attempt."""
        return BACKOFF_SECONDS[min(max(self.streak, 1), len(BACKOFF_SECONDS)) - 1]

    @property
    def suspect(self) -> str | None:
        """The machine that the latest failures keep following."""
        if not (last := self.last_failure) or not last.node_name:
            return None
        machines = [it.cause in _MAY_BE_HARDWARE and it.node_name for it in reversed(self.failures)]
        run = list(itertools.takewhile(lambda it: it == last.node_name, machines))
        # The same failure of the same node on another machine shows that it is the job's own.
        has_moved = any(
            (it.cause, it.node_index) == (last.cause, last.node_index)
            and it.node_name != last.node_name
            for it in self.failures
        )
        return last.node_name if len(run) == SUSPECT_FAILURES and not has_moved else None

    def brief(self) -> "History":
        return self._brief

    @functools.cached_property
    def _brief(self) -> "History":
        """A coordinator asks for it after each message from each node."""
        return replace(self, failures=_without_tracebacks(self.failures[-1:]))

    def merge(self, other: "History") -> "History":
        """The counts of whichever copy is further along, with the verdicts of both."""
        copies = sorted(other.failures + self.failures, key=lambda it: it.attempt)
        by_attempt = itertools.groupby(copies, key=lambda it: it.attempt)
        failures = [_fullest(list(same)) for _, same in by_attempt]
        del failures[1 : 1 - KEPT_FAILURES]
        return replace(
            max(self, other, key=_advancement),
            failures=(*_without_tracebacks(failures[:-1]), *failures[-1:]),
            has_stepped=self.has_stepped or other.has_stepped,
            suspended=max(self.suspended, other.suspended),
        )

    def record(self, verdict: Verdict) -> "History":
        """With a verdict on the open attempt, or else on the one that it kept from starting."""
        verdict = replace(verdict, attempt=self.attempt if self.is_open else self.attempt + 1)
        return self.merge(History(failures=(verdict,)))

    def recover(self, seconds: float, warm: bool) -> "History":
        last = replace(self.failures[-1], recovery_seconds=seconds, warm=warm)
        return replace(self, failures=(*self.failures[:-1], last))

    def retract(self) -> "History":
        """As it was before its last verdict, a disruption, was recorded and spent."""
        disruptions, streak = max(self.disruptions - 1, 0), max(self.streak - 1, 0)
        return replace(self, failures=self.failures[:-1], disruptions=disruptions, streak=streak)

    def objection_to_retry(
        self, verdict: Verdict, policy: Policy, exit_codes: Iterable[int] = ()
    ) -> str | None:
        """`exit_codes` are those of any other ranks that failed by themselves."""
        if verdict.cause == Cause.SETUP:
            return "the job cannot start"
        fatal = set(policy.fail_on_exit_codes) & {verdict.exit_code, *exit_codes}
        if fatal and not verdict.is_disruption:
            return f"exit code {min(fatal)} is in failOnExitCodes"
        if verdict.is_disruption:
            if self.disruptions >= policy.max_disruptions:
                return f"too many disruptions (maxDisruptions is {policy.max_disruptions})"
        elif self.restarts >= policy.max_restarts:
            return f"no restarts left (maxRestarts is {policy.max_restarts})"
        return None

    def spend(self, verdict: Verdict) -> "History":
        if verdict.is_disruption:
            return replace(self, disruptions=self.disruptions + 1, streak=self.streak + 1)
        return replace(self, restarts=self.restarts + 1, streak=self.streak + 1)


def _advancement(it: History) -> tuple[float, ...]:
    return it.attempt, not it.is_open, it.restarts, -it.disruptions, it.running_seconds, -it.streak


def _fullest(copies: list[Verdict]) -> Verdict:
    """Of one attempt's verdict. A disruption may have turned out to be the job's own doing."""
    best = max(
        reversed(copies),
        key=lambda it: (not it.is_disruption, it.recovery_seconds or 0, it.warm is False),
    )
    traceback = next(
        (it.traceback for it in copies if it.traceback and it.cause == best.cause), None
    )
    return replace(best, traceback=traceback) if traceback != best.traceback else best


def _without_tracebacks(failures: Iterable[Verdict]) -> tuple[Verdict, ...]:
    return tuple(replace(it, traceback=None) if it.traceback else it for it in failures)
