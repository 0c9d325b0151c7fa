"""Checks a change to a job's size, so that a refusal can give its reason and the remedy."""

from rankwise_cli.errors import InputError
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import MAX_NODES, MAX_SPARES, NOT_RESIZABLE
from rankwise_operator.api.status import SUSPENDED
from rankwise_operator.plan import gangs


def changes(
    job: TrainingJob, nodes: int, min_nodes: int | None, spare_nodes: int | None
) -> Manifest:
    """The patch to the job's spec, which is empty if it has that size already."""
    name, old = job.metadata.name, job.spec
    _check_range("nodes", nodes, 1, MAX_NODES)
    _check_range("minNodes", min_nodes, 1, MAX_NODES)
    _check_range("spareNodes", spare_nodes, 0, MAX_SPARES)
    patch: Manifest = {}
    if nodes != old.nodes:
        patch["nodes"] = nodes
    if min_nodes not in (None, old.min_nodes):
        patch["minNodes"] = min_nodes
    if spare_nodes not in (None, old.spare_nodes or 0):
        patch["spareNodes"] = spare_nodes or None  # None removes the field
    if not patch:
        return patch
    if not _is_resizable(job):
        raise InputError(f"the size of {name} {NOT_RESIZABLE}")
    new = old.model_copy(update={"nodes": nodes, "min_nodes": min_nodes or old.min_nodes})
    if new.least_nodes > nodes:
        raise InputError(
            f"{name} would have minNodes {new.least_nodes} but nodes {nodes}; "
            f"give --min-nodes {nodes} or less"
        )
    if new.least_nodes < nodes and gangs.of_job(job).is_fixed_size:
        raise InputError(
            f"{name} is under Kueue, which admits a fixed group of pods, so minNodes cannot be "
            f"below nodes; give --min-nodes {nodes}"
        )
    return patch


def _check_range(field: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        remedy = (
            "; to free all of a job's GPUs, suspend it" if (field, value) == ("nodes", 0) else ""
        )
        raise InputError(f"{field} must be from {least} to {most}, not {value}{remedy}")


def _is_resizable(job: TrainingJob) -> bool:
    """The same test as the CRD's rule, whose message the API server would bury in its own."""
    status = job.status
    if job.spec.suspend and status.phase == SUSPENDED:
        return True
    return status.incarnations is None if status.resizable is None else status.resizable
