"""How large a job is now, which may differ from what its spec asks for."""

from rankwise.protocol.identity import Assignment
from rankwise.text import count
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import Spec
from rankwise_operator.api.status import SUSPENDED
from rankwise_operator.decide import incarnations


def assignment(job: TrainingJob) -> Assignment:
    """The nodes and pods of the latest attempt. A job that has none to go by gets the spec's."""
    spec, status = job.spec, job.status
    if status.nodes is None or status.phase == SUSPENDED:
        return Assignment(spec.nodes, spec.procs)
    return Assignment(status.nodes, spec.procs, status.moved_nodes or {})


def is_short(job: TrainingJob) -> bool:
    """Whether the job is under way with fewer nodes than it asks for."""
    return not job.status.is_final and assignment(job).nodes < job.spec.nodes


def most_nodes(job: TrainingJob) -> int:
    """The most nodes that the job's present pods can have had, since it may have been larger."""
    pods = len(incarnations.count(job, ()))
    return max(assignment(job).nodes, pods - (job.spec.spare_nodes or 0))


def describe(spec: Spec) -> str:
    """What a spec asks for, as in `4 nodes x 8 ranks, at least 2 nodes, 1 spare`."""
    parts = [f"{count(spec.nodes, 'node')} x {count(spec.procs, 'rank')}"]
    if spec.least_nodes < spec.nodes:
        parts.append(f"at least {count(spec.least_nodes, 'node')}")
    if spec.spare_nodes:
        parts.append(count(spec.spare_nodes, "spare"))
    return ", ".join(parts)
