"""Finds the pod that runs one of a job's nodes, and the job's working folder in it."""

import posixpath
from collections.abc import Iterable

from rankwise.protocol.config import WORK_FOLDER
from rankwise_cli.client import size
from rankwise_cli.client.logs import latest_pods
from rankwise_cli.errors import InputError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan.template import HOME_FOLDER

CODE_FOLDER = posixpath.join(HOME_FOLDER, WORK_FOLDER)


class NotRunning(InputError):
    """A node has no running pod. The message says why."""


def check_node(job: TrainingJob, node: int) -> None:
    if not 0 <= node < (most := max(job.spec.nodes, size.most_nodes(job))):
        raise InputError(f"{job.metadata.name} has nodes 0 to {most - 1}, not {node}")


def running_pod(job: TrainingJob, pods: Iterable[Pod], node: int) -> Pod:
    """The pod that runs a node, or that last did. After a swap, its index is not the node's."""
    check_node(job, node)
    name, status, indices = job.metadata.name, job.status, size.assignment(job).pods
    if status.is_final:
        raise NotRunning(f"{name} has {status.phase.lower()}, and its pods have ended")
    if node >= len(indices):
        raise NotRunning(f"{name} is running without node {node}")
    pod = latest_pods(job, pods).get(indices[node])
    if not pod or not pod.is_running or pod.is_lost:
        state = ": ".join(filter(None, [status.phase, status.message]))
        raise NotRunning(f"node {node} of {name} has no running pod ({state})")
    return pod


def api_path(job: TrainingJob, pod: Pod) -> str:
    return path("Pod", job.metadata.namespace, pod.name)


def working_folder(job: TrainingJob, pod: Pod) -> str:
    """Where the ranks start. It is relative, or empty, if that depends on the image."""
    given: str = pod.container.get("workingDir") or job.spec.working_dir or ""
    has_code = job.spec.files or job.spec.code.secrets
    return posixpath.normpath(posixpath.join(CODE_FOLDER, given)) if has_code else given
