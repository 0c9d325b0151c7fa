"""Keeps one live pod for each index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankwise.protocol.config import Handover
from rankwise.protocol.history import History
from rankwise.protocol.roster import Predecessor
from rankwise.protocol.verdict import Cause, Verdict
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide import incarnations, planned_pods
from rankwise_operator.decide.avoidance import avoidance, excluded_until, of_first_pod
from rankwise_operator.decide.pod_failure import explain_failure
from rankwise_operator.decide.pods import Pod, current
from rankwise_operator.decide.unreachable_pods import WAS_SILENT
from rankwise_operator.plan import names
from rankwise_operator.plan.objects import NewPod

# A dead machine's pod stays Terminating for ever, so stop waiting this long after its grace period.
TERMINATING_MARGIN_SECONDS = 10
MAX_BACKOFF_SECONDS = 60


@dataclass(frozen=True)
class PlannedPod:
    """A pod that a node needs, and the conditions for creating it."""

    pod: NewPod
    not_before: float = 0.0
    blocking_pod: Pod | None = None  # to be deleted by force first, since its gang still counts it
    vacant_at: float = 0.0  # when the job may go on without the pod that this one replaces


def pods_to_create(job: TrainingJob, pods: Sequence[Pod], history: History) -> list[PlannedPod]:
    """A first pod for each index that has had none, and a replacement for each lost one.

    That includes the indices that scaling down has made surplus, whose pods are not to be created.
    """
    latest, noted, found = current(pods), planned_pods.noted(job.status, history), []
    retired = incarnations.retired(job)
    for node, incarnation in enumerate(incarnations.count(job, pods)):
        pod = latest.get(node)
        has_vanished = pod is None or pod.incarnation < incarnation - 1
        if incarnation == 0:
            # Only node 0 gets every verdict. They are too long to give to thousands of pods.
            handover = Handover(history.brief() if node else history)
            found.append(PlannedPod(NewPod(node, 0, handover, 0, of_first_pod(job, history))))
        elif has_vanished and (node, incarnation) in noted:
            found.append(PlannedPod(noted[node, incarnation]))
        elif not pod or has_vanished:
            message = f"pod {names.pod_name(job, node, incarnation - 1)} was deleted"
            verdict = Verdict(Cause.DISRUPTED.value, message, node_index=node)
            # It may have been deleted by force, which does not wait for its processes.
            handover = Handover(history, Predecessor(verdict, gone=node in retired))
            found.append(
                PlannedPod(NewPod(node, incarnation, handover, 0, avoidance(None, history)))
            )
        elif pod.is_lost:
            found.append(_replacement_for(pod, history))
        elif excluded_until(pod) < math.inf:
            entry, due_at = _replacement_for(pod, history), excluded_until(pod)
            found.append(replace(entry, not_before=due_at, vacant_at=due_at))
    return found


def is_failed_start(pod: Pod) -> bool:
    """Whether a pod ended by itself before it started a rank.

    No coordinator counts these, because no attempt was harmed.
    """
    if pod.termination_message and pod.termination_message.is_released:
        return False
    return pod.has_ended and pod.deletion_deadline is None and not _may_have_run(pod)


def superseded(pods: Sequence[Pod]) -> tuple[list[Pod], list[Pod]]:
    """Each node's previous pod, which is kept for its logs, and all the older ones."""
    latest = current(pods)
    previous = [pod for pod in pods if pod.incarnation == latest[pod.node].incarnation - 1]
    return previous, [pod for pod in pods if pod.incarnation < latest[pod.node].incarnation - 1]


def as_predecessor(pod: Pod, history: History) -> Predecessor | None:
    """What to tell a lost pod's successor about how that pod ended.

    A pod that never ran a rank passes on what it was told about its own predecessor.
    """
    if not _may_have_run(pod):
        return pod.handover.predecessor
    was_silent = (pod.given_up or "").startswith(WAS_SILENT)
    return Predecessor(
        explain_failure(pod), pod.has_exited, _last_attempt(pod, history), was_silent
    )


def _replacement_for(pod: Pod, history: History) -> PlannedPod:
    failed_starts, not_before, vacant_at = 0, 0.0, pod.reason_known_at
    if is_failed_start(pod):
        failed_starts = pod.failed_starts + 1
        not_before = pod.created + min(2**failed_starts, MAX_BACKOFF_SECONDS)
    elif not pod.machine:
        failed_starts = pod.failed_starts
    elif pod.deletion_deadline is not None and not (pod.has_ended or pod.given_up):
        vacant_at = pod.deletion_deadline + TERMINATING_MARGIN_SECONDS
    handover = Handover(history, as_predecessor(pod, history))
    new = NewPod(pod.node, pod.incarnation + 1, handover, failed_starts, avoidance(pod, history))
    not_before = max(not_before, vacant_at)
    if not (pod.gang.finalizer and pod.holds_resources):
        return PlannedPod(new, not_before, vacant_at=vacant_at)
    # The pod is about to fail. Its gang then stops counting it, and it can stay for its logs.
    if pod.has_ended and not pod.given_up:
        not_before = max(not_before, pod.stop_deadline + TERMINATING_MARGIN_SECONDS)
    return PlannedPod(new, not_before, pod, vacant_at)


def _last_attempt(pod: Pod, history: History) -> int | None:
    """The latest attempt that the pod took part in, if that is known.

    The kubelet may remove an evicted container before it has read the termination message. But it
    has heard of any attempt that began during its life.
    """
    if pod.termination_message:
        return pod.termination_message.history.attempt
    return history.attempt if history.attempt > pod.handover.history.attempt else None


def _may_have_run(pod: Pod) -> bool:
    if pod.has_exited:
        return pod.termination_message is not None and pod.termination_message.ran
    # A running container that the kubelet has removed leaves only a `lastState`, and no ID.
    was_running = "terminated" in pod.trainer.get("lastState", {})
    return pod.is_running or was_running or (bool(pod.termination) and pod.has_logs)
