"""The coscheduling plugin of kubernetes-sigs/scheduler-plugins."""

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.plan import names
from rankwise_operator.plan.gangs.base import Gang, pod_group


class Coscheduling(Gang):
    name = "Coscheduling"
    kind = "PodGroup"
    api_versions = ("scheduling.x-k8s.io/v1alpha1",)

    def pod_layer(self, job: TrainingJob) -> Manifest:
        return {
            "metadata": {"labels": {"scheduling.x-k8s.io/pod-group": names.base_name(job)}},
            # Its chart's default. A profile or a template can name another.
            "spec": {"schedulerName": "scheduler-plugins-scheduler"},
        }

    def group_spec(self, job: TrainingJob, template: Manifest) -> Manifest:
        return pod_group(job, template)

    def queue(self, job: TrainingJob, pod: Manifest) -> str | None:
        spec = pod["spec"]
        return None if spec.get("nodeName") else f"the queue of {spec['schedulerName']}"
