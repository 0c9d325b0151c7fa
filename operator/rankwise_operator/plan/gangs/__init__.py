"""Queues and gang schedulers. A new one is a file here, an entry below and a word in the spec."""

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.plan import names
from rankwise_operator.plan.gangs.base import Gang
from rankwise_operator.plan.gangs.coscheduling import Coscheduling
from rankwise_operator.plan.gangs.kueue import QUEUE_LABEL, Kueue
from rankwise_operator.plan.gangs.volcano import Volcano

__all__ = ["Gang", "of_job", "of_pod"]

_GANGS = {gang.name: gang for gang in (Kueue(), Volcano(), Coscheduling())}


def of_job(job: TrainingJob) -> Gang:
    """The one that a new placement would get."""
    has_label = QUEUE_LABEL in (job.metadata.labels or {})
    return _GANGS.get(job.spec.scheduling.gang, _GANGS[Kueue.name] if has_label else Gang())


def of_pod(pod: Manifest) -> Gang:
    """The one that a pod or a template was made for. The job's label may have changed since."""
    return _GANGS.get(pod["metadata"].get("annotations", {}).get(names.GANG_ANNOTATION), Gang())
