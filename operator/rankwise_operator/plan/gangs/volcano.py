"""Volcano."""

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.plan import names
from rankwise_operator.plan.gangs.base import Gang, pod_group


class Volcano(Gang):
    name = "Volcano"
    kind = "PodGroup"
    api_versions = ("scheduling.volcano.sh/v1beta1",)

    def pod_layer(self, job: TrainingJob) -> Manifest:
        return {
            "metadata": {"annotations": {"scheduling.k8s.io/group-name": names.base_name(job)}},
            "spec": {"schedulerName": "volcano"},
        }

    def group_spec(self, job: TrainingJob, template: Manifest) -> Manifest:
        spec = pod_group(job, template) | {"queue": _queue(job)}
        if priority := template["spec"].get("priorityClassName"):
            spec["priorityClassName"] = priority
        return spec

    def queue(self, job: TrainingJob, pod: Manifest) -> str | None:
        return None if pod["spec"].get("nodeName") else f"Volcano's queue {_queue(job)}"


def _queue(job: TrainingJob) -> str:
    return job.spec.scheduling.queue or "default"
