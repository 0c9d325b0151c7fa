"""What keeps a job's pods after its last attempt: a hold, the copying of its files, and a fetch."""

from rankwise.coordinator.accounts import Accounts
from rankwise.coordinator.attempt import Attempt
from rankwise.coordinator.membership import Membership
from rankwise.coordinator.revisions import Revisions
from rankwise.coordinator.work import Warnings
from rankwise.protocol.history import Policy
from rankwise.protocol.outputs import WrittenFiles
from rankwise.protocol.verdict import Verdict
from rankwise.protocol.work import Reason
from rankwise.text import count

# A hold lasts this much longer if a new revision is on its way to the pods.
REVISION_SECONDS = 30


class Ending:
    """The coordinator asks it whether the job's outcome may be announced, which ends the pods."""

    def __init__(
        self, members: Membership, accounts: Accounts, revisions: Revisions, warnings: Warnings
    ) -> None:
        self.awaits_fetch = False
        self._members, self._accounts = members, accounts
        self._revisions, self._warnings = revisions, warnings
        self._copying: set[int] = set()  # pods
        self._complaining_pod: int | None = None  # one speaks for all, since they share a volume
        self._fetch_since: float | None = None

    @property
    def is_copying(self) -> bool:
        """A pod that is leaving makes its last copy within its own grace period."""
        members = (self._members[pod] for pod in self._copying)
        return any(one.is_connected and not self._members.is_leaving(one) for one in members)

    def note(self, pod: int, files: WrittenFiles | None) -> None:
        if files and files.is_pending:
            self._copying.add(pod)
        else:
            self._copying.discard(pod)
        if files and files.problem and self._complaining_pod in (None, pod):
            self._complaining_pod = pod
            self._warnings.warn(Reason.OUTPUT_FAILED, f"pod {pod}: {files.problem}")

    def begin_attempt(self) -> None:
        self.awaits_fetch, self._fetch_since = False, None

    def may_finish(self, policy: Policy, now: float) -> bool:
        """For a job that has nothing more to run. The first call starts the wait for a fetch."""
        if self.is_copying:
            return False
        if policy.fetch_seconds and self._fetch_since is None:
            self._fetch_since = now
        since = self._fetch_since
        self.awaits_fetch = since is not None and now < since + policy.fetch_seconds
        return not self.awaits_fetch

    def delays_failure(self, attempt: Attempt, policy: Policy) -> bool:
        """A restart never waits for files to be copied, but the end of the job does."""
        verdict = attempt.triage.verdict(attempt.hangs) if self.is_copying else None
        if not verdict or policy.hold_after(verdict):
            return False
        codes = attempt.participants.exit_codes
        return bool(self._accounts.history.reason_not_to_retry(verdict, policy, codes))

    def holds(self, verdict: Verdict, policy: Policy) -> bool:
        """Whether the job keeps its pods after a verdict that it may not retry."""
        is_revised = self._revisions.is_new(self._accounts.history)
        return bool(policy.hold_after(verdict) or policy.fetch_seconds or is_revised)

    def is_hold_over(self, policy: Policy, now: float) -> bool:
        history = self._accounts.history
        extra = REVISION_SECONDS if self._revisions.is_new(history) else 0
        if self._accounts.epoch + now < history.held_until(policy) + extra:
            self.begin_attempt()  # `holdSeconds` may have been raised during a wait for a fetch
            return False
        return self.may_finish(policy, now)

    def warn_of_unkept_files(self) -> None:
        written = (member.state.written_files for _, member in sorted(self._members.items()))
        unkept = [files for files in written if files and files.unkept]
        if not unkept or self._fetch_since is not None:
            return
        total = sum(files.unkept for files in unkept)
        what = unkept[0].example if total == 1 else count(total, "file")
        example = f", such as {unkept[0].example}," if total > 1 else ""
        self._warnings.warn(
            Reason.FILES_NOT_KEPT,
            f"the job wrote {what}{example} to its working folder, which ends with its pod; to "
            "keep such files, run it with --output-path or --fetch",
        )
