"""A job's counts and verdicts, and the policy that limits them."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rankwise.protocol.revisions import Revision
from rankwise.protocol.roster import Roster
from rankwise.protocol.timing import BACKOFF_SECONDS
from rankwise.protocol.verdict import TOLD_TO_STOP, Cause, Verdict
from rankwise.protocol.work import Work

KEPT_FAILURES = 10
# An attempt that lasts this long has made progress, so disruptions before it are forgiven.
PROGRESS_SECONDS = 300
# The back-off is reset once an attempt has taken steps for this long.
STEADY_SECONDS = 5
# So many failures in a row on one machine make it suspect, if their cause may be hardware.
SUSPECT_FAILURES = 3
MAX_SWAPS = 8  # of slow machines, in a job's life
_MAY_BE_HARDWARE = (Cause.EXCEPTION, Cause.EXIT_CODE, Cause.SIGNAL, Cause.HANG, Cause.NODE_LOST)


@dataclass(frozen=True)
class Policy:
    """What can be edited while the job runs: its `failurePolicy`, size and revision."""

    max_restarts: int = 3
    max_disruptions: int = 10
    stop_grace_seconds: int = 5
    hang_timeout_seconds: int | None = None
    fail_on_exit_codes: tuple[int, ...] = ()
    warm_restart: bool = True
    longest_stop_grace_seconds: int = 0  # that the job's pods have had, if it has been edited
    protect_checkpoints: bool = True
    # None on plain machines, and beside pods of the first release. The size is then fixed, and the
    # coordinator stays in node 0's pod.
    roster: Roster | None = None
    # The counts that lost pods have left with the operator, and others may not have heard.
    history: "History | None" = None
    hold_seconds: int = 0
    fetch_seconds: int = 0
    revision: Revision | None = None
    slow_machine_seconds: int | None = None

    @property
    def fence_grace(self) -> int:
        """The stop grace to allow for in a node that is cut off, and so has heard of no edit."""
        return max(self.stop_grace_seconds, self.longest_stop_grace_seconds)

    def hold_after(self, verdict: Verdict) -> int:
        """How long to wait for the user's fix. A fault of the cluster needs none."""
        return 0 if verdict.is_disruption else self.hold_seconds

    def merge(self, other: "Policy") -> "Policy":
        """The newer of two copies, or `other` if they are as new. It has no news of lost pods."""
        ours, theirs = self.roster, other.roster
        if not ours or not theirs:
            return replace(other, roster=ours) if ours else other
        newer, roster = (self, ours) if ours.generation > theirs.generation else (other, theirs)
        indices = max(len(ours.all_indices), len(theirs.all_indices))
        return replace(
            newer,
            history=None,
            longest_stop_grace_seconds=max(self.fence_grace, other.fence_grace),
            roster=replace(roster, indices=indices, coordinator=0, vacancies=()),
        )


@dataclass(frozen=True)
class Hold:
    """Records that a job would have failed after this attempt, but has kept its pods."""

    attempt: int
    since: float  # in Unix time
    reason: str  # why it may not restart by itself


@dataclass(frozen=True)
class History:
    """What a job has been through: its attempts, the restarts that it has spent, and its verdicts.

    The coordinator, each agent's termination message and the job's status all hold a copy, so that
    it survives the loss of any of them. `merge` brings two copies together.
    """

    attempt: int = -1  # the latest that was started
    restarts: int = 0
    disruptions: int = 0
    failures: tuple[Verdict, ...] = ()  # only the latest keeps its traceback
    running_seconds: float = 0.0  # from the first attempt's start to the latest verdict
    stepping_seconds: float = 0.0
    streak: int = 0  # failures in a row, none after STEADY_SECONDS of steps
    has_stepped: bool = False  # so there may be a checkpoint
    suspended: int = -1  # the latest attempt to have been stopped on purpose, as by a suspension
    work: Work = Work()
    revision: int = 0  # the number of the latest attempt's
    hold: Hold | None = None  # the latest, which may be over
    swapped_nodes: tuple[int, ...] = ()  # that have left a machine for being slow there

    @property
    def last_failure(self) -> Verdict | None:
        return self.failures[-1] if self.failures else None

    @property
    def is_open(self) -> bool:
        """Whether the latest attempt has not ended yet, so that its ranks may be alive."""
        failed = self.last_failure.attempt if self.last_failure else -1
        return self.attempt > max(failed, self.suspended)

    @property
    def current_hold(self) -> Hold | None:
        """A hold ends with the next attempt, or with a suspension."""
        hold = self.hold
        return (
            hold
            if hold and self.failures and hold.attempt >= self.attempt > self.suspended
            else None
        )

    @property
    def held_failure(self) -> str:
        """The message with which the job fails if the current hold runs out."""
        assert self.hold
        return f"{self.hold.reason}: {self.failures[-1].with_hint}"

    def held_until(self, policy: Policy) -> float:
        """When the current hold runs out, in Unix time."""
        assert self.hold
        return self.hold.since + policy.hold_after(self.failures[-1])

    @property
    def failure_to_recover_from(self) -> Verdict | None:
        """The last failure, unless an attempt has been stopped on purpose since."""
        last = self.last_failure
        return last if last and last.attempt > self.suspended else None

    @property
    def backoff(self) -> int:
        """The least time from the last failure to the next attempt."""
        return BACKOFF_SECONDS[min(max(self.streak, 1), len(BACKOFF_SECONDS)) - 1]

    @property
    def suspect(self) -> str | None:
        """The machine on which the last few failures all happened, if it may be their cause."""
        last = self.last_failure
        return last.node_name if last and self.failures_on_one_machine == SUSPECT_FAILURES else None

    @property
    def failures_on_one_machine(self) -> int:
        """How many of the latest failures in a row one machine may have caused."""
        if not (last := self.last_failure) or not last.node_name:
            return 0
        machines = [
            failure.cause in _MAY_BE_HARDWARE and failure.node_name
            for failure in reversed(self.failures)
        ]
        run = list(itertools.takewhile(lambda machine: machine == last.node_name, machines))
        # The same failure of the same node on another machine shows that it is the job's own.
        has_moved = any(
            (failure.cause, failure.node_index) == (last.cause, last.node_index)
            and failure.node_name != last.node_name
            for failure in self.failures
        )
        return 0 if has_moved else len(run)

    def brief(self) -> "History":
        """With only the last verdict and no traceback, so that it fits a termination message."""
        return self._brief

    @functools.cached_property
    def _brief(self) -> "History":
        """Cached, since a coordinator needs it after each message from each node."""
        return replace(self, failures=_without_tracebacks(self.failures[-1:]))

    def merge(self, other: "History") -> "History":
        """The counts of whichever copy is further along, with the verdicts of both."""
        copies = sorted(other.failures + self.failures, key=lambda failure: failure.attempt)
        by_attempt = itertools.groupby(copies, key=lambda failure: failure.attempt)
        failures = [_fullest(list(same)) for _, same in by_attempt]
        del failures[1 : 1 - KEPT_FAILURES]  # keeps the first and the latest ones
        holds = filter(None, [self.hold, other.hold])
        return replace(
            max(self, other, key=_advancement),
            failures=(*_without_tracebacks(failures[:-1]), *failures[-1:]),
            has_stepped=self.has_stepped or other.has_stepped,
            suspended=max(self.suspended, other.suspended),
            work=self.work.merge(other.work),
            revision=max(self.revision, other.revision),
            hold=max(holds, key=lambda hold: (hold.attempt, hold.since), default=None),
            swapped_nodes=tuple(sorted({*self.swapped_nodes, *other.swapped_nodes})),
        )

    def record(self, verdict: Verdict) -> "History":
        """Adds a verdict on the open attempt, or else on the next, which it kept from starting."""
        verdict = replace(verdict, attempt=self.attempt if self.is_open else self.attempt + 1)
        return self.merge(History(failures=(verdict,)))

    def recover(self, seconds: float | None, warm: bool) -> "History":
        """Adds to the last verdict how the job recovered from it."""
        last = replace(self.failures[-1], recovery_seconds=seconds, warm=warm)
        return replace(self, failures=(*self.failures[:-1], last))

    def stop_without_failure(self) -> "History":
        """Closes the open attempt with no verdict, and spends nothing."""
        return replace(self, suspended=self.attempt)

    def note_swap(self, node: int) -> "History":
        return replace(self, swapped_nodes=tuple(sorted({*self.swapped_nodes, node})))

    def retract(self) -> "History":
        """Undoes `record` and `spend` for the last verdict, which must be a disruption."""
        disruptions, streak = max(self.disruptions - 1, 0), max(self.streak - 1, 0)
        return replace(self, failures=self.failures[:-1], disruptions=disruptions, streak=streak)

    def reason_not_to_retry(
        self, verdict: Verdict, policy: Policy, exit_codes: Iterable[int] = ()
    ) -> str | None:
        """Why the policy allows no further attempt after this verdict, or None if it allows one.

        `exit_codes` are those of any other ranks that failed by themselves.
        """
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
        """Counts the verdict against `maxDisruptions` or against `maxRestarts`."""
        if verdict.is_disruption:
            return replace(self, disruptions=self.disruptions + 1, streak=self.streak + 1)
        return replace(self, restarts=self.restarts + 1, streak=self.streak + 1)


def _advancement(history: History) -> tuple[float, ...]:
    """Sorts copies of one history from the oldest to the newest.

    Within one attempt, the disruptions and the streak only ever go down: progress resets them.
    """
    return (
        history.attempt,
        not history.is_open,
        history.restarts,
        -history.disruptions,
        history.running_seconds,
        -history.streak,
    )


def _fullest(copies: list[Verdict]) -> Verdict:
    """The best informed of several copies of one attempt's verdict.

    That is one that blames the job, if any does, since a disruption can turn out to be the job's
    own doing. Next comes the one with the latest recovery time. It gets a traceback, the reason
    for a pod's stop, and what the job resumed from, from any copy that has one.
    """
    best = max(
        reversed(copies),
        key=lambda copy: (
            not copy.is_disruption,
            -1 if copy.recovery_seconds is None else copy.recovery_seconds,
            copy.warm is False,
            copy.warm is not None,
        ),
    )
    if best.message == TOLD_TO_STOP:
        reasons = {copy.message for copy in copies if copy.cause == best.cause} - {TOLD_TO_STOP}
        best = replace(best, message=min(reasons, default=TOLD_TO_STOP))
    if resumed := next((copy for copy in (best, *copies) if copy.resumed_from), None):
        best = replace(best, resumed_from=resumed.resumed_from, lost_steps=resumed.lost_steps)
    traceback = next(
        (copy.traceback for copy in copies if copy.traceback and copy.cause == best.cause), None
    )
    return replace(best, traceback=traceback) if traceback != best.traceback else best


def _without_tracebacks(failures: Iterable[Verdict]) -> tuple[Verdict, ...]:
    return tuple(
        replace(failure, traceback=None) if failure.traceback else failure for failure in failures
    )
