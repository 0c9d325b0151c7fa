"""What the operator needs to know about whoever admits a job's pods."""

import re
from collections.abc import Sequence
from decimal import Decimal

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import trainer


class Gang:
    """How the operator works with one gang scheduler.

    The defaults are those for none, with which each pod is scheduled by itself.
    """

    name = ""
    # The kind of the group: the object that stands for a placement's pods, and has its base name.
    kind = ""
    api_versions: tuple[str, ...] = ()  # any one will do
    # The finalizer with which the scheduler keeps each pod until it is replaced. Such a scheduler
    # deletes a replacement as one pod too many, unless the old pod has failed or is gone.
    finalizer: str | None = None
    # Whether it admits a set number of pods, so that a job can neither start short nor be resized.
    is_fixed_size = False

    def pod_layer(self, job: TrainingJob) -> Manifest:
        """The labels, annotations and fields to merge into every pod."""
        return {}

    def group_spec(self, job: TrainingJob, template: Manifest) -> Manifest | None:
        """The spec of the group, or None if the operator is not the one to create it."""
        return None

    def queue(self, job: TrainingJob, pod: Manifest) -> str | None:
        """Names the queue in which this pod waits to be admitted, if it does."""
        return None

    def has_pinned(self, pod: Manifest) -> bool:
        """Whether the scheduler has tied this pod to one machine for as long as its group lasts."""
        return False

    def no_more_replacements(self, pods: Sequence[Manifest]) -> tuple[str, Manifest] | None:
        """A pod's name and a patch that tell the scheduler that the job has finished.

        It is None if the scheduler knows already, or has no need to.
        """
        return None


def pod_group(job: TrainingJob, template: Manifest) -> Manifest:
    """The fields that Volcano's and coscheduling's PodGroups share.

    The group can start once `minNodes` pods fit. `minResources` leaves out sidecars, since it is
    only a minimum.
    """
    resources, nodes = trainer(template).get("resources", {}), job.spec.least_nodes
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    totals = {name: _times(str(amount), nodes) for name, amount in amounts.items()}
    return {"minMember": nodes, "minResources": totals}


def _times(quantity: str, factor: int) -> str:
    """Multiplies a Kubernetes quantity, and keeps its suffix."""
    return re.sub(r"[0-9.]+", lambda number: f"{Decimal(number[0]) * factor:f}", quantity, count=1)
