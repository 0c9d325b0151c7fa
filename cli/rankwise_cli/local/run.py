"""`rankwise run --local`."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from rankwise.protocol.config import LOOPBACK, Variable
from rankwise.text import count
from rankwise_cli.errors import InputError
from rankwise_cli.local import kubelet
from rankwise_cli.local.folders import RunFolder
from rankwise_cli.local.gpus import share_gpus
from rankwise_cli.local.supervisor import Hooks, Supervisor, stop_seconds
from rankwise_cli.output import say
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import Scheduling, Spec
from rankwise_operator.decide import times
from rankwise_operator.plan import objects
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import pod_template

MAX_RANKS = 256


def run_locally(job: TrainingJob, file: str, hooks: Hooks) -> Supervisor:
    """Runs the job to its end. The result holds the final job, and any signals that stopped it."""
    _check(job, file)
    # Open any closed standard stream, or a socket that the agents inherit could get its number.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    identity = {"uid": str(uuid.uuid4()), "creation_timestamp": times.show(time.time())}
    job = job.model_copy(update={"metadata": job.metadata.model_copy(update=identity)})
    job = _with_absolute_checkpoint_paths(job)
    token = secrets.token_hex()
    with _writing_temporary_files():
        folder = RunFolder(job.metadata.name)
    try:
        listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        try:
            envs = _prepare_nodes(job, folder, listener.getsockname()[1], token)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        spec = job.spec
        size = f"{count(spec.nodes, 'node')} x {count(spec.procs, 'rank')}"
        say(f"running {job.metadata.name}: {size}")
        if spec.template.model_fields_set or spec.resources.model_fields_set or spec.profile:
            say("resources, profile and template are not used here, except the trainer's env")
        if spec.code.secrets:
            say("code is on the cluster, so it is not used here")
        if spec.suspend or spec.scheduling != Scheduling():
            say("suspend and scheduling are not used here")
        supervisor = Supervisor(job, envs, _entrypoint(spec), hooks)
        asyncio.run(supervisor.run(listener, token))
    finally:
        folder.tidy(job.spec.files)
    return supervisor


def _check(job: TrainingJob, file: str) -> None:
    if job.spec.world_size > MAX_RANKS:
        raise InputError(
            f"{file}: spec.nodes: the job has {job.spec.world_size} ranks and local mode runs "
            f"at most {MAX_RANKS}; lower nodes or procsPerNode"
        )


def _with_absolute_checkpoint_paths(job: TrainingJob) -> TrainingJob:
    """A relative one starts from the caller's folder, since the ranks' may be a temporary one."""
    if (wanted := job.spec.checkpoint) is None:
        return job
    paths = {"path": wanted.path, "start_from": wanted.start_from}
    absolute = {
        name: str(Path(os.path.expanduser(path)).absolute()) for name, path in paths.items() if path
    }
    spec = job.spec.model_copy(update={"checkpoint": wanted.model_copy(update=absolute)})
    return job.model_copy(update={"spec": spec})


@contextlib.contextmanager
def _writing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write temporary files ({error.strerror}); "
            "free some space, or set TMPDIR to another folder"
        ) from None


def _prepare_nodes(
    job: TrainingJob, folder: RunFolder, port: int, token: str
) -> list[dict[str, str]]:
    """Each agent's environment: the planned pod's, with this machine's paths and ports."""
    template = pod_template(job, coordinator=LOOPBACK)
    pods = [
        objects.pod(job, template, NewPod(node), coordinator=None) for node in range(job.spec.nodes)
    ]
    config = dataclasses.replace(
        objects.job_config(job, template),
        working_dir=_working_dir(job.spec),
        gpus=0,  # skips the agent's check of the GPU count, which share_gpus has made
        pod_grace_seconds=stop_seconds(job),
    )
    with _writing_temporary_files():
        homes = [folder.make_home(node) for node in range(job.spec.nodes)]
        kubelet.write_config(folder.config, pods[0], config, token)
    envs = []
    for pod, home, gpus in zip(pods, homes, share_gpus(job.spec, os.environ), strict=True):
        here = {
            Variable.CONFIG: str(folder.config),
            Variable.HOME: str(home),
            Variable.TERMINATION_MESSAGE: str(home / "termination-message.json"),
            Variable.PORT: str(port),
            Variable.READY_PORT: "",
            **gpus,
        }
        planned = kubelet.resolve_env(pod, os.environ)
        planned.pop("NVIDIA_VISIBLE_DEVICES", None)  # for a container runtime to read
        envs.append(dict(os.environ) | planned | here)
    return envs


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
