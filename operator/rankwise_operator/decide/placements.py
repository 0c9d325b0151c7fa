"""When a job gives up all of its pods, and when it gets new ones.

A placement is one set of pods with their replacements, Service, ConfigMap and group. Its release is
written to status before any pod is stopped, and then runs to its end whatever the spec says.
"""

import math
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, Report, TerminationMessage
from rankwise.protocol.timing import fence_seconds
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.text import count
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import SUSPENDED, Status
from rankwise_operator.decide import outcome, times
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names

# Of `timeoutSeconds`. Two jobs that were in each other's way must not come back together.
RETRY_SHARES = 0.1, 0.5


def track_incomplete(job: TrainingJob, status: Status, pods: Iterable[Pod], now: float) -> Status:
    """Times how long the job has held machines that it cannot use. `pods` are the latest."""
    placed = sum(pod.holds_a_machine and not pod.has_ended for pod in pods)
    has_gaps = status.phase != Phase.RUNNING and 0 < placed < job.spec.nodes
    since = (status.placed.incomplete_since or times.show(now)) if has_gaps else None
    return status.with_placement(incomplete_since=since, retry_time=None)


def timeout_at(job: TrainingJob, status: Status) -> float:
    since = status.placed.incomplete_since
    return times.parse(since) + job.spec.scheduling.timeout_seconds + 1 if since else math.inf


def retry_at(job: TrainingJob) -> float:
    stamp = job.status.placed.retry_time
    return times.parse(stamp) if stamp else -math.inf


def requeue(job: TrainingJob, report: Report, pods: Collection[Pod], now: float) -> Status:
    history = report.history
    if history.is_open:
        known = (pod.handover.predecessor for pod in pods if not pod.holds_a_machine)
        verdict = next((it.verdict for it in known if it), _LOST)
        verdict = replace(verdict, time=times.show(now))
        if ending := outcome.from_lost_attempt(job, history, verdict):
            return statuses.ended(job, ending, history, now)
        history = history.record(verdict).spend(verdict)
    message = (
        f"released all pods, since only some had machines for "
        f"{job.spec.scheduling.timeout_seconds} s: {report.message}"
    )
    status = _waiting(job, message, history, now)
    return status.with_placement(releasing=True, incomplete_since=None)


def suspend(job: TrainingJob, history: History, now: float) -> Status:
    status = statuses.suspended(job, "stopping the ranks", history, is_done=False, now=now)
    return status.with_placement(releasing=True, incomplete_since=None, retry_time=None)


def releasing(job: TrainingJob, pods: Sequence[Pod], now: float) -> Status:
    """With all that the stopped pods have to tell, which may be that the job was over."""
    notes = [
        _before_the_release(job.status, pod.termination_message)
        for pod in pods
        if pod.termination_message
    ]
    history = statuses.gather_history(job.status, notes, None)
    if ending := outcome.from_agents(notes, None, history):
        return statuses.ended(job, ending, history, now).with_placement(releasing=False)
    if job.spec.suspend or job.status.phase == SUSPENDED:
        status = suspend(job, history, now)
    else:
        status = _waiting(job, job.status.message, history, now)
        if history.is_open:  # it began unseen, and the next coordinator must not count it as lost
            status = status.with_placement(suspended_attempt=history.attempt)
    return status.with_placement(has_stepped=history.has_stepped)


def gone_at(job: TrainingJob, pods: Iterable[Pod]) -> float:
    """When no rank can be left. A dead machine never says so, and gets a lease's time."""
    patience = fence_seconds(job.spec.failure_policy.stop_grace_seconds)
    ends = (it.stop_deadline + patience for it in pods if it.holds_a_machine or _may_start(it))
    return max(ends, default=-math.inf)


def released(job: TrainingJob, now: float) -> Status:
    status, number = job.status, job.status.placed.number
    if status.phase == SUSPENDED:
        status = suspended(job, now)
    else:
        share = random.Random(f"{names.uid(job)}{number}").uniform(*RETRY_SHARES)
        retry = times.show(now + 1 + share * job.spec.scheduling.timeout_seconds)
        message = f"trying again at {retry}; {status.message}"
        history = statuses.gather_history(status, [], None)
        status = _waiting(job, message, history, now).with_placement(retry_time=retry)
    has_secret = status.placed.has_secret or status.incarnations is not None
    status = status.model_copy(update={"incarnations": None})
    return status.with_placement(number=number + 1, releasing=False, has_secret=has_secret)


def suspended(job: TrainingJob, now: float) -> Status:
    history = statuses.gather_history(job.status, [], None)
    message = "set suspend to false to run it, as `rankwise resume` does"
    return statuses.suspended(job, message, history, is_done=True, now=now)


def resume(job: TrainingJob, now: float) -> Status:
    """To be written before anything is made from the spec, since that ends the time for edits."""
    old = job.status
    since = next((it.last_transition_time for it in old.conditions if it.type == SUSPENDED), "")
    seconds = old.placed.suspended_seconds + (math.ceil(now - times.parse(since)) if since else 0)
    message = f"0 of {count(job.spec.nodes, 'pod')} ready"
    status = _waiting(job, message, statuses.gather_history(old, [], None), now)
    return status.with_placement(suspended_seconds=seconds)


_LOST = Verdict(Cause.DISRUPTED.value, "a pod was lost, and could not be replaced")


def _waiting(job: TrainingJob, message: str, history: History, now: float) -> Status:
    phase = Phase.PENDING if history.attempt < 0 else Phase.RESTARTING
    return statuses.ongoing(job, Report(phase, message, history), now)


def _may_start(pod: Pod) -> bool:
    return pod.holds_resources and pod.deletion_deadline is None


def _before_the_release(status: Status, note: TerminationMessage) -> TerminationMessage:
    """To the agents it looks like any other disruption, and may even be one too many."""
    history, last = note.history, note.history.last_failure
    if not last or not last.is_disruption or last.attempt < history.attempt:
        return note
    if any(it.attempt == last.attempt for it in status.failures):
        return note
    history = replace(history, failures=(), disruptions=status.disruptions)
    return TerminationMessage(ran=note.ran, history=history)
