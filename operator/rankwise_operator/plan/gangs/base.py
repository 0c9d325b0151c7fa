"""What the operator needs to know about whoever admits a job's pods."""

import re
from collections.abc import Sequence
from decimal import Decimal

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import trainer


class Gang:
    """This one is nobody: each pod is scheduled by itself."""

    name = ""
    # The object that stands for a placement's pods, and has its base_name for a name.
    kind = ""
    api_versions: tuple[str, ...] = ()  # any one will do
    # With this it holds on to each pod until that is replaced. It deletes a replacement as one too
    # many unless the old pod has failed or gone.
    finalizer: str | None = None

    def pod_layer(self, job: TrainingJob) -> Manifest:
        """What every pod needs."""
        return {}

    def group_spec(self, job: TrainingJob, template: Manifest) -> Manifest | None:
        """None unless it is for the operator to create that object."""
        return None

    def queue(self, job: TrainingJob, pod: Manifest) -> str | None:
        """Where this pod waits to be admitted, if it does."""
        return None

    def no_more_replacements(self, pods: Sequence[Manifest]) -> tuple[str, Manifest] | None:
        """A pod's name and a patch, if it has yet to learn that no replacement will come."""
        return None


def pod_group(job: TrainingJob, template: Manifest) -> Manifest:
    """The fields that both kinds of PodGroup have. Sidecars are left out: it is only a minimum."""
    resources, nodes = trainer(template).get("resources", {}), job.spec.nodes
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    totals = {name: _times(str(amount), nodes) for name, amount in amounts.items()}
    return {"minMember": nodes, "minResources": totals}


def _times(quantity: str, factor: int) -> str:
    return re.sub(r"[0-9.]+", lambda it: f"{Decimal(it[0]) * factor:f}", quantity, count=1)
