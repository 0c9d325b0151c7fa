"""Queues and gang schedulers.

To add one, write a subclass of `Gang` in a file here, list it in `_GANGS`, and add its name to
`Scheduling.gang` in `api/spec.py`.
"""

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import KUEUE_IS_FIXED
from rankwise_operator.plan import names
from rankwise_operator.plan.gangs.base import Gang
from rankwise_operator.plan.gangs.coscheduling import Coscheduling
from rankwise_operator.plan.gangs.kueue import QUEUE_LABEL, Kueue, NoGang, has_taken
from rankwise_operator.plan.gangs.volcano import Volcano

__all__ = ["Gang", "mistake", "of_job", "of_pod"]

_GANGS = {gang.name: gang for gang in (Kueue(), Volcano(), Coscheduling())}


def of_job(job: TrainingJob) -> Gang:
    """The gang scheduler that a new placement of the job would get."""
    has_label = QUEUE_LABEL in (job.metadata.labels or {})
    return _GANGS.get(job.spec.scheduling.gang, _GANGS[Kueue.name] if has_label else NoGang())


def of_pod(pod: Manifest) -> Gang:
    """The gang scheduler that a pod or a template was made for. The job may name another by now.

    For a pod that was made for none, it is Kueue if that has taken the pod anyway.
    """
    name = pod["metadata"].get("annotations", {}).get(names.GANG_ANNOTATION)
    return _GANGS.get(name, _GANGS[Kueue.name] if has_taken(pod) else NoGang())


def mistake(job: TrainingJob) -> str | None:
    """Why the job cannot run under its gang scheduler, if that is so.

    The CRD checks this for `scheduling.gang`, but CEL cannot see the job's labels.
    """
    if of_job(job).is_fixed_size and job.spec.least_nodes < job.spec.nodes:
        return f"spec.minNodes: the job has the label {QUEUE_LABEL}, and {KUEUE_IS_FIXED}"
    return None
