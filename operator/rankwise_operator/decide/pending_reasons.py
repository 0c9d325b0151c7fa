"""What keeps a job's pods from running."""

from collections.abc import Collection, Iterable, Sequence

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.pod_failure import explain_failure
from rankwise_operator.decide.pods import Pod

QUEUED, NO_CODE = "waiting in", "is waiting for its code"
_UNDER_WAY = ("ContainerCreating", "PodInitializing")


def obstacle(pods: Iterable[Pod]) -> str | None:
    found = [text for pod in sorted(pods, key=lambda it: it.node) if (text := _obstacle(pod))]
    if len(found) > 1:
        return f"{found[0]} (and {len(found) - 1} more)"
    return found[0] if found else None


def queue(job: TrainingJob, pods: Collection[Pod]) -> str | None:
    """Says so if every pod waits to be admitted, with the scheduler's reason if it gives one."""
    queues = [pod.gang.queue(job, pod.manifest) for pod in pods]
    if len(queues) < job.spec.nodes or not all(queues):
        return None
    scheduled = min(pods, key=lambda it: it.node).condition("PodScheduled")
    reason = scheduled.get("reason") == "Unschedulable" and scheduled.get("message")
    return f"{QUEUED} {queues[0]}" + (f": {reason}" if reason else "")


def unexplained(pods: Iterable[Pod]) -> Pod | None:
    """A pod whose status does not say why it waits. Only events tell of a missing volume, say."""
    return next((pod for pod in pods if pod.machine and not pod.is_running), None)


def from_events(job: TrainingJob, pod: Pod, warnings: Sequence[Manifest]) -> str | None:
    relevant = [it for it in warnings if it.get("reason") not in ("FailedScheduling", "Unhealthy")]
    latest = max(relevant, key=lambda it: it.get("lastTimestamp") or "", default=None)
    if not latest:
        return None
    message = latest.get("message", "")
    # That is routine, since a job's code is uploaded after the job.
    if absent := [it for it in job.spec.code.secrets if f'secret "{it}" not found' in message]:
        return f"pod {pod.name} {NO_CODE}, in the Secret {absent[0]}"
    return f"pod {pod.name}: {latest['reason']}: {message}"


def _obstacle(pod: Pod) -> str | None:
    if pod.has_ended or pod.given_up:
        verdict = explain_failure(pod)
        return f"{verdict.cause}: {verdict.message}"
    if pod.deletion_deadline is not None:
        return f"pod {pod.name} is terminating"
    scheduled = pod.condition("PodScheduled")
    if scheduled.get("status") == "False":
        barred = " and ".join(pod.avoidance.barred)
        away = f" away from {barred}, which had a GPU fault" if barred else ""
        return f"pod {pod.name} cannot be scheduled{away}: {scheduled.get('message', '')}"
    scheduler = pod.manifest["spec"].get("schedulerName", "default-scheduler")
    if not pod.machine and scheduler != "default-scheduler":
        return f"pod {pod.name} is waiting for the scheduler {scheduler}"
    for container in pod.containers:
        waiting = container.get("state", {}).get("waiting", {})
        if not pod.is_running and waiting.get("reason", _UNDER_WAY[0]) not in _UNDER_WAY:
            what = f"container {container['name']} (image {container['image']})"
            detail = f"{waiting['reason']}: {waiting.get('message', '')}"
            return f"pod {pod.name} cannot start {what}: {detail}"
    return None
