"""Kueue, through its groups of plain pods."""

from collections.abc import Sequence

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.plan import names
from rankwise_operator.plan.gangs.base import Gang

_GROUP = "kueue.x-k8s.io"
QUEUE_LABEL = f"{_GROUP}/queue-name"
_PRIORITY_LABEL = f"{_GROUP}/priority-class"
_RETRIABLE = f"{_GROUP}/retriable-in-group"
_GROUP_LABEL = f"{_GROUP}/pod-group-name"
_TOPOLOGY_ANNOTATIONS = {
    f"{_GROUP}/podset-{kind}-topology" for kind in ("required", "preferred", "unconstrained")
}


def has_taken(pod: Manifest) -> bool:
    """Whether Kueue's webhook has marked this pod as one of a group that it manages."""
    labels = pod["metadata"].get("labels", {})
    return labels.get(f"{_GROUP}/managed") == "true" and _GROUP_LABEL in labels


class NoGang(Gang):
    """For a job that names no scheduler. Its pods are still marked as one group of Kueue's.

    Kueue takes every pod of a namespace that has a LocalQueue named `default`, and would otherwise
    admit them one by one. Anywhere else the marks have no effect.
    """

    def pod_layer(self, job: TrainingJob) -> Manifest:
        return _group_layer(job, {})


class Kueue(Gang):
    name = "Kueue"
    kind = "Workload"
    api_versions = (f"{_GROUP}/v1beta2", f"{_GROUP}/v1beta1")
    finalizer = f"{_GROUP}/managed"
    is_fixed_size = True

    def pod_layer(self, job: TrainingJob) -> Manifest:
        given = job.metadata.labels or {}
        labels = {QUEUE_LABEL: job.spec.scheduling.queue or given.get(QUEUE_LABEL) or "default"}
        if _PRIORITY_LABEL in given:
            labels[_PRIORITY_LABEL] = given[_PRIORITY_LABEL]
        return _group_layer(job, labels)

    def queue(self, job: TrainingJob, pod: Manifest) -> str | None:
        if {"name": f"{_GROUP}/admission"} in pod["spec"].get("schedulingGates", []):
            name = pod["metadata"]["labels"].get(QUEUE_LABEL)
            return f"Kueue's queue {name}" if name else "Kueue, which needs scheduling.queue"
        return None

    def has_pinned(self, pod: Manifest) -> bool:
        """Topology-aware scheduling gives a replacement the same machine as the pod before it."""
        is_by_topology = not _TOPOLOGY_ANNOTATIONS.isdisjoint(pod["metadata"]["annotations"])
        return is_by_topology and "kubernetes.io/hostname" in pod["spec"].get("nodeSelector", {})

    def no_more_replacements(self, pods: Sequence[Manifest]) -> tuple[str, Manifest] | None:
        """Kueue keeps its finalizers and the quota until one pod is marked as not retriable."""
        held = [pod["metadata"] for pod in pods]
        held = [metadata for metadata in held if self.finalizer in metadata.get("finalizers", [])]
        if not held or any(metadata["annotations"].get(_RETRIABLE) == "false" for metadata in held):
            return None
        return held[0]["name"], {"metadata": {"annotations": {_RETRIABLE: "false"}}}


def _group_layer(job: TrainingJob, labels: dict[str, str]) -> Manifest:
    annotations = {
        f"{_GROUP}/pod-group-total-count": str(job.spec.pods),
        f"{_GROUP}/pod-group-pod-index-label": names.NODE_LABEL,
        # Kueue's own hash covers affinity, which differs in a pod that avoids a machine.
        f"{_GROUP}/role-hash": "trainer",
    }
    labels = labels | {_GROUP_LABEL: names.base_name(job)}
    return {"metadata": {"labels": labels, "annotations": annotations}}
