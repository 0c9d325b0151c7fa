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


class Kueue(Gang):
    name = "Kueue"
    kind = "Workload"
    api_versions = (f"{_GROUP}/v1beta2", f"{_GROUP}/v1beta1")
    finalizer = f"{_GROUP}/managed"

    def pod_layer(self, job: TrainingJob) -> Manifest:
        given = job.metadata.labels or {}
        labels = {
            QUEUE_LABEL: job.spec.scheduling.queue or given.get(QUEUE_LABEL) or "default",
            f"{_GROUP}/pod-group-name": names.base_name(job),
        }
        if _PRIORITY_LABEL in given:
            labels[_PRIORITY_LABEL] = given[_PRIORITY_LABEL]
        annotations = {
            f"{_GROUP}/pod-group-total-count": str(job.spec.nodes),
            f"{_GROUP}/pod-group-pod-index-label": names.NODE_LABEL,
            # Kueue's own hash covers affinity, which differs in a pod that avoids a machine.
            f"{_GROUP}/role-hash": "trainer",
        }
        return {"metadata": {"labels": labels, "annotations": annotations}}

    def queue(self, job: TrainingJob, pod: Manifest) -> str | None:
        if {"name": f"{_GROUP}/admission"} in pod["spec"].get("schedulingGates", []):
            return f"Kueue's queue {pod['metadata']['labels'].get(QUEUE_LABEL)}"
        return None

    def no_more_replacements(self, pods: Sequence[Manifest]) -> tuple[str, Manifest] | None:
        """Kueue keeps its finalizers and the quota until one pod is marked as not retriable."""
        held = [pod["metadata"] for pod in pods]
        held = [metadata for metadata in held if self.finalizer in metadata.get("finalizers", [])]
        if not held or any(metadata["annotations"].get(_RETRIABLE) == "false" for metadata in held):
            return None
        return held[0]["name"], {"metadata": {"annotations": {_RETRIABLE: "false"}}}
