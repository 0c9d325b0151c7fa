"""Whether a job is over, and how."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rankwise.protocol.history import History
from rankwise.protocol.messages import FINAL_PHASES, Phase, Report, TerminationMessage
from rankwise.protocol.progress import Progress
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.text import count
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide import times
from rankwise_operator.decide.pod_failure import explain_failure
from rankwise_operator.decide.pods import Pod, current
from rankwise_operator.decide.replacement import is_false_start


@dataclass(frozen=True)
class Outcome:
    phase: Phase
    reason: str
    message: str
    verdict: Verdict | None = None  # one that no coordinator has recorded
    progress: Progress | None = None


def from_agents(
    notes: Iterable[TerminationMessage], report: Report | None, history: History
) -> Outcome | None:
    """Any one copy of the outcome is final."""
    copies = [(note.outcome, note.message, note.progress) for note in notes]
    if report:
        copies.insert(0, (report.phase, report.message, report.progress))
    for phase, message, progress in copies:
        if phase and phase in FINAL_PHASES:
            failure = history.last_failure if phase == Phase.FAILED else None
            reason = "Completed" if phase == Phase.SUCCEEDED else "Failed"
            reason = str(failure.cause) if failure else reason
            return Outcome(phase, reason, message or phase.value, progress=progress)
    return None


def from_mistake(message: str) -> Outcome:
    verdict = Verdict(Cause.SETUP.value, message)
    return Outcome(Phase.FAILED, verdict.cause, message, verdict)


def from_false_starts(job: TrainingJob, pods: Sequence[Pod]) -> Outcome | None:
    """Pods that keep ending before they run a rank get the same limits as attempts."""
    for pod in filter(is_false_start, current(pods).values()):
        verdict = explain_failure(pod)
        spent = replace(History(), restarts=pod.false_starts, disruptions=pod.false_starts)
        if objection := spent.reason_not_to_retry(verdict, job.spec.failure_policy.for_worker()):
            if verdict.cause != Cause.SETUP:
                objection = f"{count(pod.false_starts + 1, 'pod')} ended before starting a rank"
            return Outcome(Phase.FAILED, verdict.cause, f"{objection}: {verdict}", verdict)
    return None


def from_lost_attempt(job: TrainingJob, history: History, verdict: Verdict) -> Outcome | None:
    """For an attempt that no coordinator is going to settle."""
    objection = history.reason_not_to_retry(verdict, job.spec.failure_policy.for_worker())
    if objection:
        return Outcome(Phase.FAILED, verdict.cause, f"{objection}: {verdict}", verdict)
    return None


def deadline(job: TrainingJob, has_started: bool) -> tuple[float, Outcome] | None:
    """The deadline that applies now, and the end that it would bring."""
    spec, status = job.spec, job.status
    allowance = status.placed.suspended_seconds + _ROUNDING
    if status.start_time and (limit := spec.active_deadline_seconds):
        message = f"stopped after activeDeadlineSeconds, {limit} s"
        ending = Outcome(Phase.FAILED, "ActiveDeadlineExceeded", message)
        return times.parse(status.start_time) + limit + allowance, ending
    created = job.metadata.creation_timestamp
    if not has_started and created and (limit := spec.start_deadline_seconds):
        message = f"not started within startDeadlineSeconds, {limit} s: {status.message}"
        ending = Outcome(Phase.FAILED, "StartDeadlineExceeded", message.removesuffix(": "))
        return times.parse(created) + limit + allowance, ending
    return None


# Timestamps drop the fraction of their second, and a job is owed all of its time.
_ROUNDING = 1
