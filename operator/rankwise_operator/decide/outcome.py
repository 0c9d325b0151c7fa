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
from rankwise_operator.decide.pods import Pod, wanted
from rankwise_operator.decide.replacement import is_failed_start


@dataclass(frozen=True)
class Outcome:
    """How a job has finished. `reason` becomes the reason of its conditions."""

    phase: Phase
    reason: str
    message: str
    verdict: Verdict | None = None  # one that no coordinator has recorded
    progress: Progress | None = None
    waiting_reason: str | None = None  # what kept a job from starting in time


def from_agents(
    termination_messages: Iterable[TerminationMessage], report: Report | None, history: History
) -> Outcome | None:
    """The coordinator's outcome, from its report or from any pod's termination message.

    Every agent is given the same outcome, so any one copy is final.
    """
    copies = [(copy.outcome, copy.message, copy.progress) for copy in termination_messages]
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
    """Fails a job whose spec can never run."""
    verdict = Verdict(Cause.SETUP.value, message)
    return Outcome(Phase.FAILED, verdict.cause, message, verdict)


def from_failed_starts(job: TrainingJob, pods: Sequence[Pod]) -> Outcome | None:
    """Fails a job whose pods keep ending before they start a rank.

    No coordinator counts such pods, so the failure policy's limits are applied to them here. They
    are replaced for ever as long as the job has enough others.
    """
    latest = wanted(job, pods).values()
    failing = sum(
        is_failed_start(pod) or (pod.failed_starts > 0 and not pod.is_ready) for pod in latest
    )
    # A job that has been scaled up must not fail for the pods that it has yet to grow into.
    if job.spec.pods - failing >= min(job.spec.least_nodes, job.status.nodes or job.spec.nodes):
        return None
    for pod in filter(is_failed_start, latest):
        verdict = explain_failure(pod)
        spent = replace(History(), restarts=pod.failed_starts, disruptions=pod.failed_starts)
        if objection := spent.reason_not_to_retry(verdict, job.spec.failure_policy.for_worker()):
            if verdict.cause != Cause.SETUP:
                objection = f"{count(pod.failed_starts + 1, 'pod')} ended before starting a rank"
            return Outcome(Phase.FAILED, verdict.cause, f"{objection}: {verdict}", verdict)
    return None


def from_lost_attempt(job: TrainingJob, history: History, verdict: Verdict) -> Outcome | None:
    """Applies the failure policy to an attempt whose coordinator is about to be stopped."""
    objection = history.reason_not_to_retry(verdict, job.spec.failure_policy.for_worker())
    if objection:
        return Outcome(Phase.FAILED, verdict.cause, f"{objection}: {verdict}", verdict)
    return None


def deadline(job: TrainingJob, has_started: bool) -> tuple[float, Outcome] | None:
    """When the deadline that applies now runs out, and the outcome if it does."""
    spec, status = job.spec, job.status
    allowance = status.placed.suspended_seconds + _ROUNDING
    if status.start_time and (limit := spec.active_deadline_seconds):
        message = f"stopped after activeDeadlineSeconds, {limit} s"
        result = Outcome(Phase.FAILED, "ActiveDeadlineExceeded", message)
        return times.parse(status.start_time) + limit + allowance, result
    created = job.metadata.creation_timestamp
    if not has_started and created and (limit := spec.start_deadline_seconds):
        message = f"not started within startDeadlineSeconds, {limit} s: {status.message}"
        result = Outcome(
            Phase.FAILED,
            "StartDeadlineExceeded",
            message.removesuffix(": "),
            waiting_reason=status.waiting_reason,
        )
        return times.parse(created) + limit + allowance, result
    return None


# Timestamps are rounded down to the second, and a job must not be stopped early.
_ROUNDING = 1
