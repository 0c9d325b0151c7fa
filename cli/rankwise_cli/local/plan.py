"""Turns the operator's plan for a pod into the files and variables of an agent on this machine."""

import dataclasses
import os
import shutil
from dataclasses import dataclass

from rankwise.protocol.config import LOOPBACK, Variable
from rankwise_cli.errors import InputError
from rankwise_cli.local import kubelet
from rankwise_cli.local.folders import RunFolder, writing_temporary_files
from rankwise_cli.local.gpus import share_gpus
from rankwise_cli.output import say
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import DEFAULT_GRACE_SECONDS
from rankwise_operator.api.spec import Spec
from rankwise_operator.plan import objects
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import pod_template

MAX_RANKS = 256


def stop_seconds(job: TrainingJob) -> int:
    """The ranks' grace period after Ctrl-C. With a last checkpoint to write, it is a pod's."""
    grace, checkpoint = job.spec.failure_policy.stop_grace_seconds, job.spec.checkpoint
    return max(grace, DEFAULT_GRACE_SECONDS) if checkpoint and checkpoint.path else grace


def check_size(spec: Spec) -> None:
    if (ranks := spec.pods * spec.procs) > MAX_RANKS:
        spares = ", with its spares," if spec.spare_nodes else ""
        raise InputError(
            f"spec.nodes: the job has {ranks} ranks{spares} and local mode runs "
            f"at most {MAX_RANKS}; lower nodes or procsPerNode"
        )


@dataclass(frozen=True)
class PlannedAgent:
    pod: Manifest
    env: dict[str, str]


class Plan:
    """Prepares a local job's agents. Making it raises InputError if this machine cannot run them.

    `port` is the one at which a new agent first looks for the coordinator.
    """

    def __init__(self, job: TrainingJob, folder: RunFolder, port: int, token: str) -> None:
        self._folder, self._port = folder, port
        self._template = pod_template(job, coordinator=LOOPBACK)
        config = dataclasses.replace(
            objects.job_config(job, self._template),
            working_dir=_working_dir(job.spec),
            gpus=0,  # skips the agent's check of the GPU count, which share_gpus has made
            pod_grace_seconds=stop_seconds(job),
        )
        with writing_temporary_files():
            kubelet.write_job_files(folder.config, config, token)
        self._gpus = share_gpus(job.spec, os.environ)
        kubelet.resolve_env(objects.pod(job, self._template, NewPod(0)), os.environ)
        self.entrypoint = _entrypoint(job.spec)

    def make_room(self, spec: Spec) -> None:
        """For a job whose size is about to change. Each index keeps its GPUs."""
        check_size(spec)
        if spec.pods > len(self._gpus):
            self._gpus = share_gpus(spec, os.environ)

    def agent(self, job: TrainingJob, new: NewPod, coordinator: int | None) -> PlannedAgent:
        """Writes one agent's files. Its environment is the pod's, with this machine's paths."""
        pod = objects.pod(job, self._template, new, coordinator)
        with writing_temporary_files():
            home = self._folder.make_home(new.node, new.incarnation)
            config = home.with_name(f"{home.name}-config")
            kubelet.write_pod_files(config, self._folder.config, pod)
        here = {
            Variable.CONFIG: str(config),
            Variable.HOME: str(home),
            Variable.TERMINATION_MESSAGE: str(home / "termination-message.json"),
            Variable.PORT: str(self._port),
            Variable.READY_PORT: "",
            **self._gpus[new.node],
        }
        planned = kubelet.resolve_env(pod, os.environ)
        planned.pop("NVIDIA_VISIBLE_DEVICES", None)  # for a container runtime to read
        return PlannedAgent(pod, dict(os.environ) | planned | here)


def _working_dir(spec: Spec) -> str | None:
    folder = spec.working_dir
    if folder and os.path.isabs(folder) and not os.path.isdir(folder):
        say(f"this machine has no {folder}, so workingDir is not used")
        return None
    return folder


def _entrypoint(spec: Spec) -> list[str]:
    """The spec's entrypoint, if this machine has its program, as it may have `uv`."""
    if spec.entrypoint and not shutil.which(spec.entrypoint[0]):
        say(f"this machine has no {spec.entrypoint[0]}, so entrypoint is not used")
        return []
    return spec.entrypoint
