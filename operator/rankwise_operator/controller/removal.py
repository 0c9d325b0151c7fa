"""Ends and deletes what a job no longer needs."""

import logging
from collections.abc import Sequence

from rankwise_operator.api.base import KIND
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.controller.kube import Kube, for_each
from rankwise_operator.decide import times
from rankwise_operator.decide.cleanup import cleanup
from rankwise_operator.decide.pods import Pod, current
from rankwise_operator.plan import gangs, names, objects

logger = logging.getLogger(__name__)


async def tidy(kube: Kube, job: TrainingJob, pods: Sequence[Pod], now: float) -> float:
    """`pods` are those of every placement. Returns when there will be more to do."""
    chores, namespace = cleanup(job, pods, now), job.metadata.namespace
    ending = {
        "metadata": {"annotations": {names.ENDED_ANNOTATION: times.show(now)}},
        "spec": {"activeDeadlineSeconds": 1},
    }

    async def delete(pod: Pod) -> None:
        # The next attempt waits no longer than this for its ranks. Zero would not wait at all.
        grace = max(job.spec.failure_policy.stop_grace_seconds, 1) if pod.given_up else None
        await kube.delete(_where(pod), pod.manifest["metadata"]["uid"], grace)

    await for_each(chores.end, lambda pod: kube.patch(_where(pod), ending))
    await for_each(chores.delete, delete)
    await for_each(chores.force_delete, lambda pod: force_delete(kube, pod))
    if job.status.is_final:
        await _leave_the_gang(
            kube, job, [it for it in pods if it.base_name == names.base_name(job)]
        )
    if chores.delete_job:
        logger.info("deleting it after ttlSecondsAfterFinished")
        await kube.delete(path(KIND, namespace, job.metadata.name), names.uid(job))
    return chores.again_at


async def dissolve(kube: Kube, job: TrainingJob, pods: Sequence[Pod]) -> None:
    """Deletes what a placement had beside its pods."""
    namespace, name = job.metadata.namespace, names.base_name(job)
    # The spec may name another gang by now.
    stored = await kube.get(path("ConfigMap", namespace, name))
    gang = gangs.of_pod(objects.stored_template(stored)) if stored else _gang(job, pods)
    await _delete_group(kube, gang, namespace, name)
    for kind in ("Service", "ConfigMap"):
        await kube.delete(path(kind, namespace, name))


async def force_delete(kube: Kube, pod: Pod) -> None:
    """Removes a pod at once, without waiting for its machine or its gang."""
    metadata = pod.manifest["metadata"]
    others = [it for it in metadata.get("finalizers", []) if it != pod.gang.finalizer]
    patch = {"finalizers": others, "resourceVersion": metadata["resourceVersion"]}
    await kube.patch(_where(pod), {"metadata": patch})
    await kube.delete(_where(pod), metadata["uid"], grace=0)


async def let_go(kube: Kube, namespace: str, orphans: Sequence[Pod]) -> None:
    """A gang would keep a deleted job's pods, and their quota, for replacements that never come."""
    held = {pod.base_name: pod.gang for pod in orphans if pod.gang.finalizer}
    for name, gang in held.items():
        await _delete_group(kube, gang, namespace, name)


async def _leave_the_gang(kube: Kube, job: TrainingJob, pods: Sequence[Pod]) -> None:
    gang, namespace = _gang(job, pods), job.metadata.namespace
    if no_more_replacements := gang.no_more_replacements(
        [pod.manifest for pod in current(pods).values()]
    ):
        await kube.patch(path("Pod", namespace, no_more_replacements[0]), no_more_replacements[1])
    # Deleting its group makes a gang with finalizers delete the pods, and so their logs.
    if not any(pod.has_logs if gang.finalizer else pod.holds_a_machine for pod in pods):
        await _delete_group(kube, gang, namespace, names.base_name(job))


async def _delete_group(kube: Kube, gang: gangs.Gang, namespace: str | None, name: str) -> None:
    if version := await kube.served(gang.kind, gang.api_versions):
        await kube.delete(path(gang.kind, namespace, name, version))


def _gang(job: TrainingJob, pods: Sequence[Pod]) -> gangs.Gang:
    return pods[0].gang if pods else gangs.of_job(job)


def _where(pod: Pod) -> str:
    return path("Pod", pod.manifest["metadata"]["namespace"], pod.name)
