"""Copies files to and from a job: its node's pod, or once that has gone, its volume."""

import os
import posixpath
from collections.abc import Callable, Sequence

from rankwise.access.archive import target_of
from rankwise.protocol.outputs import node_folder
from rankwise_cli.client import nodes, transfer, volume
from rankwise_cli.client.api import Api
from rankwise_cli.client.transfer import Copy, Missing
from rankwise_cli.errors import InputError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import outputs

_NEXT_TIME = (
    "to keep a job's files, run it with --output-path on a volume, or bring them home with --fetch"
)


def download(
    api: Api,
    job: TrainingJob,
    pods: Sequence[Pod],
    node: int,
    source: str,
    destination: str,
    on_wait: Callable[[str], None],
) -> Copy:
    """A relative `source` starts from the job's working folder."""
    target, sources = target_of(destination, source), _on_volume(job, node, source)
    try:
        pod = nodes.running_pod(job, pods, node)
    except nodes.NotRunning as error:
        why = str(error)
    else:
        inner = posixpath.join(nodes.working_folder(job, pod), source) or "."
        # An earlier pod may have written it, and a path must not stop working when a job resumes.
        places = list(dict.fromkeys([inner, *sources]))
        try:
            return transfer.receive(api, nodes.api_path(job, pod), places, target)
        except Missing as error:
            raise Missing(f"{error} on node {node}; `rankwise shell` shows what there is") from None
    if not sources:
        raise InputError(f"{why}, and it has no outputPath; {_NEXT_TIME}")
    try:
        with volume.mounted(api, job, pods, sources[-1], on_wait) as reader:
            return transfer.receive(api, reader, sources, target)
    except volume.NoVolume as error:
        remedy = _NEXT_TIME
        if source.startswith("/") and job.spec.output_path:
            remedy = "give a relative path, to read the job's output folder"
        raise InputError(f"{why}, and {error}; {remedy}") from None


def _on_volume(job: TrainingJob, node: int, source: str) -> list[str]:
    """Where a path may be found without the node's pod, the likeliest first."""
    if source.startswith("/"):
        return [source]
    if not (folder := job.status.output_path or outputs.folder(job)):
        return []
    return [posixpath.join(folder, node_folder(node), source), posixpath.join(folder, source)]


def upload(
    api: Api, job: TrainingJob, pods: Sequence[Pod], node: int, source: str, destination: str
) -> Copy:
    """A relative `destination` starts from the job's working folder."""
    if not os.path.exists(source):
        raise Missing(f"there is no {source} on this computer")
    try:
        pod = nodes.running_pod(job, pods, node)
    except nodes.NotRunning as error:
        raise nodes.NotRunning(f"{error}; files can be copied only to a running pod") from None
    inner = posixpath.join(nodes.working_folder(job, pod), destination) or "."
    return transfer.send(api, nodes.api_path(job, pod), source, inner)
