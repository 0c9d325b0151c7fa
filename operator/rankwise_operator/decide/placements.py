"""When a job releases all of its pods, and when it gets new ones.

A placement is one set of pods with their replacements, Service, ConfigMap and group. A job releases
it when it is suspended (`suspend`), or has waited too long for some of its machines (`requeue`).
The release is written to status before any pod is stopped, and then runs to its end (`releasing`,
`released`) even if the spec changes meanwhile.
"""

import math
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, Report, TerminationMessage
from rankwise.protocol.progress import Progress
from rankwise.protocol.timing import fence_seconds
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.text import count
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import DEFAULT_GRACE_SECONDS
from rankwise_operator.api.status import SUSPENDED, Status
from rankwise_operator.decide import (
    avoidance,
    holds,
    incarnations,
    outcome,
    planned_pods,
    times,
    work,
)
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.pods import Pod, current, termination_messages
from rankwise_operator.plan import names
from rankwise_operator.plan.objects import worker_policy

# A requeued job waits for a random share of `timeoutSeconds` in this range, so that two jobs that
# were in each other's way do not come back together.
RETRY_SHARES = 0.1, 0.5
_STOPPING = "waiting for the pods to stop; "


def track_incomplete(job: TrainingJob, status: Status, pods: Iterable[Pod], now: float) -> Status:
    """Records since when the job has been holding some machines while it waits for the others.

    `pods` are each node's latest.
    """
    placed = sum(pod.holds_a_machine and not pod.has_ended for pod in pods)
    is_incomplete = status.phase != Phase.RUNNING and 0 < placed < job.spec.least_nodes
    since = (status.placed.incomplete_since or times.show(now)) if is_incomplete else None
    return status.with_placement(incomplete_since=since, retry_time=None)


def timeout_at(job: TrainingJob, status: Status) -> float:
    """When a job that has only some of its machines is to be requeued."""
    since = status.placed.incomplete_since
    return times.parse(since) + job.spec.scheduling.timeout_seconds + 1 if since else math.inf


def requeue_at(job: TrainingJob, status: Status, pods: Iterable[Pod]) -> float:
    """When the job is to be requeued, for a timeout or for a machine that it excludes."""
    stuck = [] if status.phase == Phase.RUNNING and status.nodes != job.spec.pods else pods
    return min([timeout_at(job, status), *map(avoidance.requeue_at, stuck)])


def retry_at(job: TrainingJob) -> float:
    """The time before which a requeued job gets no new pods."""
    stamp = job.status.placed.retry_time
    return times.parse(stamp) if stamp else -math.inf


def requeue(
    job: TrainingJob,
    report: Report,
    pods: Collection[Pod],
    now: float,
    waiting_reason: str | None = None,
) -> Status:
    """Begins the release of a job that has waited too long for the rest of its machines.

    An attempt that is still open counts as a disruption, which fails the job if it is one too many.
    The status keeps `waiting_reason` until the job tries again.
    """
    history = report.history
    if history.is_open:
        known = [pod.handover.predecessor for pod in pods if not pod.holds_a_machine]
        known += [
            pod.handover.predecessor for pod in planned_pods.noted(job.status, history).values()
        ]
        verdict = next((predecessor.verdict for predecessor in known if predecessor), _LOST)
        verdict = replace(verdict, time=times.show(now))
        if result := outcome.from_lost_attempt(job, history, verdict):
            return statuses.ended(job, result, history, now)
        history = history.record(verdict).spend(verdict)
    why, excluded = f"only some had machines for {job.spec.scheduling.timeout_seconds} s", None
    if stuck := next((pod for pod in pods if now >= avoidance.requeue_at(pod)), None):
        why = "there was no room away from a machine with a GPU fault"
        excluded = list(stuck.avoidance.excluded) if stuck.incarnation else None
    message = f"{_STOPPING}released all pods, since {why}: {report.message}"
    status = _waiting(job, message, history, now, waiting_reason)
    return status.with_placement(releasing=True, incomplete_since=None, excluded_machines=excluded)


def suspend(
    job: TrainingJob, history: History, now: float, progress: Progress | None = None
) -> Status:
    """Begins the release of a job whose spec says `suspend`."""
    message = "waiting for the pods to stop, which may take their whole grace period"
    report = Report(Phase.PENDING, message, history, progress)
    status = statuses.suspended(job, report, is_done=False, now=now)
    return status.with_placement(
        releasing=True, incomplete_since=None, retry_time=None, excluded_machines=None
    )


def releasing(
    job: TrainingJob, pods: Sequence[Pod], now: float, report: Report | None = None
) -> Status:
    """The status during a release, updated from the termination messages of the stopped pods.

    Those may show that the job finished just before it was stopped. The coordinator's last `report`
    adds its work, time and progress, but no verdict, since it may take the release for a failure.
    """
    messages = [_without_our_stop(job.status, message) for message in termination_messages(pods)]
    history = statuses.gather_history(job.status, messages, None)
    history = work.with_latest(history, [report.history] if report else [])
    if result := outcome.from_agents(messages, None, history):
        return statuses.ended(job, result, history, now).with_placement(releasing=False)
    if job.spec.suspend or job.status.phase == SUSPENDED:
        status = suspend(job, history, now, report.progress if report else None)
    else:
        status = _waiting(
            job, holds.without_remedy(job.status), history, now, job.status.waiting_reason
        )
        # An attempt began after the release was decided. The next coordinator must not count it as
        # lost.
        if history.is_open:
            status = status.with_placement(suspended_attempt=history.attempt)
    return status.with_placement(has_stepped=history.has_stepped)


def record_stopping_pods(
    job: TrainingJob, status: Status, pods: Sequence[Pod], now: float
) -> Status:
    """Adds to the first status of a release which pods it is to wait for.

    A pod that is deleted by force vanishes while its ranks may still use their grace. Afterwards,
    only this count shows that it was there.
    """
    if not status.placed.releasing or status.incarnations is None:
        return status
    wait = max((pod.grace for pod in pods), default=DEFAULT_GRACE_SECONDS) + _fence_seconds(job)
    latest = current(pods)
    had_pods = {index for index, number in enumerate(incarnations.count(job, pods)) if number}
    missing = len(had_pods - latest.keys() - incarnations.retired(job)) if status.start_time else 0
    vanished = sum(
        pod.handover.predecessor is not None
        and not pod.handover.predecessor.gone
        and pod.handover.history.attempt >= (status.attempt or 0)  # no attempt has begun since
        and now < pod.created + wait
        for pod in latest.values()
    )
    stopping = sum(pod.has_logs for pod in pods) + missing + vanished
    deadline = times.show(now + wait) if stopping else None
    return status.with_placement(stopping_pods=stopping, stop_deadline=deadline)


def gone_at(job: TrainingJob, pods: Sequence[Pod]) -> float:
    """When no rank of these pods, or of any that have vanished, can be running any more.

    A dead machine never confirms that its pod has stopped, so the wait for it ends once its agent
    must have stopped the ranks by itself, for lack of a coordinator.
    """
    placed, fence = job.status.placed, _fence_seconds(job)
    ends = [pod.stop_deadline + fence for pod in pods if pod.holds_a_machine or _may_start(pod)]
    present = sum(pod.has_logs and not pod.is_deleted_by_force for pod in pods)
    if placed.stop_deadline and present < placed.stopping_pods:
        ends.append(times.parse(placed.stop_deadline))
    return max(ends, default=-math.inf)


def released(job: TrainingJob, now: float) -> Status:
    """Ends a release: counts a new placement and, unless the job is suspended, sets its retry."""
    status, number = job.status, job.status.placed.number
    if status.phase == SUSPENDED:
        status = suspended(job, now)
    else:
        share = random.Random(f"{names.uid(job)}{number}").uniform(*RETRY_SHARES)
        retry = times.show(now + 1 + share * job.spec.scheduling.timeout_seconds)
        message = f"trying again at {retry}; {holds.without_remedy(status).removeprefix(_STOPPING)}"
        history = statuses.gather_history(status, [], None)
        status = _waiting(job, message, history, now, status.waiting_reason)
        status = status.with_placement(retry_time=retry)
    status = work.without_snapshot(status)
    has_secret = status.placed.has_secret or status.incarnations is not None
    status = status.model_copy(update=dict.fromkeys(statuses.OF_PLACEMENT))
    status = status.with_placement(
        stopping_pods=0, stop_deadline=None, planned_pods=None, retired=None
    )
    return status.with_placement(number=number + 1, releasing=False, has_secret=has_secret)


def suspended(job: TrainingJob, now: float) -> Status:
    """The status of a suspended job whose pods have all stopped."""
    history = statuses.gather_history(job.status, [], None)
    message = "set suspend to false to run it, as `rankwise resume` does"
    if unsaved := work.unsaved(job, history.work):
        message = f"{unsaved}; {message}"
    return statuses.suspended(job, Report(Phase.PENDING, message, history), is_done=True, now=now)


def resume(job: TrainingJob, now: float) -> Status:
    """Leaves the phase `Suspended`, and adds the time spent in it to the deadlines.

    This must be written before any object is made from the spec, because the API server accepts
    edits to the spec for as long as the phase is `Suspended`.
    """
    old = work.in_new_folder(job, now)
    job = job.model_copy(update={"status": old})
    since = next(
        (
            condition.last_transition_time
            for condition in old.conditions
            if condition.type == SUSPENDED
        ),
        "",
    )
    seconds = old.placed.suspended_seconds + (math.ceil(now - times.parse(since)) if since else 0)
    message = f"waiting for {count(job.spec.pods, 'new pod')}"
    status = _waiting(job, message, statuses.gather_history(old, [], None), now)
    return status.with_placement(suspended_seconds=seconds)


_LOST = Verdict(Cause.DISRUPTED.value, "a pod was lost, and could not be replaced")


def _waiting(
    job: TrainingJob, message: str, history: History, now: float, reason: str | None = None
) -> Status:
    return statuses.ongoing(job, Report(Phase.PENDING, message, history), now, reason)


def _fence_seconds(job: TrainingJob) -> float:
    return fence_seconds(worker_policy(job).fence_grace, job.spec.lease)


def _may_start(pod: Pod) -> bool:
    return pod.holds_resources and pod.deletion_deadline is None


def _without_our_stop(status: Status, message: TerminationMessage) -> TerminationMessage:
    """Removes from a termination message the disruption that the release itself has caused.

    Agents cannot tell it from any other, and may even have failed the job for one disruption too
    many, so their outcome is dropped too.
    """
    history, last = message.history, message.history.last_failure
    if not last or not last.is_disruption or last.attempt < history.attempt:
        return message
    if any(failure.attempt == last.attempt for failure in status.failures):
        return message
    history = replace(history, failures=(), disruptions=status.disruptions)
    return TerminationMessage(ran=message.ran, history=history)
