"""Why a job's pods are not running yet."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Status, WaitingReason
from rankwise_operator.decide.pod_failure import explain_failure
from rankwise_operator.decide.pods import Pod

# The kubelet's reasons for a container that is on its way, with nothing wrong.
_STARTING = ("ContainerCreating", "PodInitializing")
# The kubelet's reasons for an image that it cannot get.
_NO_IMAGE = ("ErrImagePull", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName")
# The scheduler's words when no machine would do even if it were empty. Older versions of
# Kubernetes do not tell a machine that is too small from one that is full.
_NO_MACHINE_WOULD_DO = re.compile(r"0/(\d+) nodes are available: \1 Preemption is not helpful")
# The messages of release 0.1.0, which wrote no `waitingReason`. The first that matches counts.
# These stay as they are, whatever today's messages become.
_RELEASED_MESSAGES = {
    "^waiting in": WaitingReason.QUEUED,
    "is waiting for its code": WaitingReason.CODE_MISSING,
    "count/pods": WaitingReason.POD_COUNT_EXCEEDED,
    r"\w+ is not installed": WaitingReason.SCHEDULER_MISSING,
    "there is no profile": WaitingReason.PROFILE_UNUSABLE,
    "ErrImage|ImagePull|InvalidImageName": WaitingReason.IMAGE_NOT_PULLED,
    "running prepare": WaitingReason.PREPARING,
    r"^\d+ of \d+ pods? ready$": WaitingReason.PODS_STARTING,
}


@dataclass(frozen=True)
class PendingReason:
    reason: WaitingReason  # for programs
    message: str  # for people

    def is_news(self, status: Status) -> bool:
        """Whether the status had another problem, and not just other details after the colon.

        The details change with each of the kubelet's and the scheduler's retries.
        """
        old, new = (text.partition(": ")[0] for text in (status.message, self.message))
        return (status.waiting_reason, old) != (self.reason, new)


def of_status(status: Status) -> str | None:
    """A status's `waitingReason`, or for a status without one, what its message implies."""
    if status.waiting_reason:
        return status.waiting_reason
    for pattern, reason in _RELEASED_MESSAGES.items():
        if re.search(pattern, status.message):
            return reason
    return None


def from_pods(pods: Iterable[Pod]) -> PendingReason | None:
    """The first problem that a pod's own status shows, and how many other pods have one."""
    problems = list(filter(None, map(_problem, sorted(pods, key=lambda pod: pod.node))))
    if not problems:
        return None
    others = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    return replace(problems[0], message=problems[0].message + others)


def from_queue(job: TrainingJob, pods: Collection[Pod]) -> PendingReason | None:
    """Names the queue if every pod waits to be admitted, with the scheduler's reason, if any."""
    queues = [pod.gang.queue(job, pod.manifest) for pod in pods]
    if len(queues) < job.spec.least_nodes or not all(queues):
        return None
    scheduled = min(pods, key=lambda pod: pod.node).condition("PodScheduled")
    detail = scheduled.get("reason") == "Unschedulable" and scheduled.get("message")
    message = f"waiting in {queues[0]}" + (f": {detail}" if detail else "")
    return PendingReason(WaitingReason.QUEUED, message)


def of_startup(job: TrainingJob, pods: Mapping[int, Pod], has_coordinator: bool) -> str | None:
    """What the pod that is furthest behind waits for, while nothing is known to be wrong.

    `pods` are each index's latest. A coordinator knows better what a running pod waits for.
    """
    placed = {index: pod for index, pod in pods.items() if pod.machine and not pod.is_lost}
    if len(placed) < job.spec.least_nodes:
        noun = "pod" if job.spec.is_elastic else "node"
        return f"waiting for a machine for {noun} {min(set(range(job.spec.pods)) - placed.keys())}"
    behind = sorted(placed.values(), key=lambda pod: (pod.is_running, pod.is_ready, pod.node))
    pod = behind[-job.spec.least_nodes]  # the job need not wait for those before it
    if pod.is_running:
        is_known = has_coordinator or pod.is_ready
        return None if is_known else f"waiting for the agent in pod {pod.name} to be ready"
    statuses = pod.status.get("initContainerStatuses", [])
    running = [status["name"] for status in statuses if "running" in status.get("state", {})]
    if running and pod.condition("Initialized").get("status") != "True":
        return f"waiting for the init container {running[-1]} in pod {pod.name}"
    return f"waiting for the images and volumes of pod {pod.name}"


def unexplained(pods: Iterable[Pod]) -> Pod | None:
    """A pod that has a machine but is not running. Only its events show a missing volume, say."""
    return next((pod for pod in pods if pod.machine and not pod.is_running), None)


def from_events(job: TrainingJob, pod: Pod, warnings: Sequence[Manifest]) -> PendingReason | None:
    """The latest of a scheduled pod's warning events that can explain why it has not started."""
    relevant = [
        event for event in warnings if event.get("reason") not in ("FailedScheduling", "Unhealthy")
    ]
    latest = max(relevant, key=lambda event: event.get("lastTimestamp") or "", default=None)
    if not latest:
        return None
    message = latest.get("message", "")
    # This is routine, since `rankwise run` uploads the code after it has created the job.
    for secret in job.spec.code.secrets:
        if f'secret "{secret}" not found' in message:
            message = f"pod {pod.name} is waiting for its code, in the Secret {secret}"
            return PendingReason(WaitingReason.CODE_MISSING, message)
    return _not_running(f"pod {pod.name}: {latest['reason']}: {message}")


def _not_running(message: str) -> PendingReason:
    return PendingReason(WaitingReason.POD_NOT_RUNNING, message)


def _problem(pod: Pod) -> PendingReason | None:
    """What this pod's status shows to be wrong with it, if anything."""
    if pod.is_lost:
        verdict = explain_failure(pod)
        awaited = "its replacement" if pod.has_ended or pod.given_up else "it to stop"
        return _not_running(f"{verdict.cause}: {verdict.message}; waiting for {awaited}")
    if gates := [gate["name"] for gate in pod.manifest["spec"].get("schedulingGates", [])]:
        return _not_running(f"pod {pod.name} is waiting at the scheduling gate {', '.join(gates)}")
    if pod.condition("PodScheduled").get("status") == "False":
        return _unschedulable(pod)
    scheduler = pod.manifest["spec"].get("schedulerName", "default-scheduler")
    if not pod.machine and scheduler != "default-scheduler":
        return _not_running(f"pod {pod.name} is waiting for the scheduler {scheduler}")
    for container in pod.containers:
        waiting = container.get("state", {}).get("waiting", {})
        if not pod.is_running and waiting.get("reason", _STARTING[0]) not in _STARTING:
            what = f"container {container['name']} (image {container['image']})"
            detail = f"{waiting['reason']}: {waiting.get('message', '')}"
            message = f"pod {pod.name} cannot start {what}: {detail}"
            if waiting["reason"] in _NO_IMAGE:
                return PendingReason(WaitingReason.IMAGE_NOT_PULLED, message)
            return _not_running(message)
    return None


def _unschedulable(pod: Pod) -> PendingReason:
    """A pod that is too large is left to wait too, since an autoscaler may add a larger machine."""
    detail = pod.condition("PodScheduled").get("message", "")
    subject = f"pod {pod.name} cannot be scheduled"
    if excluded := " and ".join(pod.avoidance.excluded):
        return _not_running(f"{subject} away from {excluded}, which had a GPU fault: {detail}")
    lacking = " and ".join(re.findall(r"Insufficient (\S*\w)", detail))
    if lacking and _NO_MACHINE_WOULD_DO.search(detail):
        why = f"no machine that it may use has enough {lacking}, even when idle"
        return PendingReason(WaitingReason.POD_TOO_LARGE, f"{subject}, since {why}: {detail}")
    return _not_running(f"{subject}: {detail}")
