"""`rankwise run --local`."""

import asyncio
import os
import secrets
import time
import uuid
from pathlib import Path

from rankwise_cli.client import size
from rankwise_cli.errors import InputError
from rankwise_cli.local.folders import RunFolder, writing_temporary_files
from rankwise_cli.local.plan import Plan, check_size
from rankwise_cli.local.pods import open_listener
from rankwise_cli.local.supervisor import Hooks, Supervisor
from rankwise_cli.output import say
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import Scheduling
from rankwise_operator.decide import times
from rankwise_operator.plan import outputs


def run_locally(job: TrainingJob, file: str, hooks: Hooks) -> Supervisor:
    """Runs the job to its end. The result holds the final job, and any signals that stopped it."""
    # Open any closed standard stream, or a socket that the agents inherit could get its number.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    identity = {"uid": str(uuid.uuid4()), "creation_timestamp": times.show(time.time())}
    job = job.model_copy(update={"metadata": job.metadata.model_copy(update=identity)})
    job = _with_absolute_paths(job)
    token = secrets.token_hex()
    with writing_temporary_files():
        folder = RunFolder(job.metadata.name)
    try:
        listener = open_listener()
        try:
            check_size(job.spec)
            plan = Plan(job, folder, listener.getsockname()[1], token)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        spec = job.spec
        say(f"running {job.metadata.name}: {size.describe(spec)}")
        if kept := outputs.folder(job):
            say(f"its output folder is {kept}")
        if spec.template.model_fields_set or spec.resources.model_fields_set or spec.profile:
            say("resources, profile and template are not used here, except the trainer's env")
        if spec.code.secrets:
            say("code is on the cluster, so it is not used here")
        if spec.suspend or spec.scheduling != Scheduling():
            say("suspend and scheduling are not used here")
        supervisor = Supervisor(job, plan, hooks)
        asyncio.run(supervisor.run(listener, token))
    finally:
        folder.tidy(job.spec.files)
    return supervisor


def _with_absolute_paths(job: TrainingJob) -> TrainingJob:
    """A relative one starts from the caller's folder, since the ranks' may be a temporary one."""
    spec = job.spec.model_copy(update=_absolute(output_path=job.spec.output_path))
    if (wanted := spec.checkpoint) is not None:
        paths = _absolute(path=wanted.path, start_from=wanted.start_from)
        spec = spec.model_copy(update={"checkpoint": wanted.model_copy(update=paths)})
    return job.model_copy(update={"spec": spec})


def _absolute(**paths: str | None) -> dict[str, str]:
    return {
        name: str(Path(os.path.expanduser(path)).absolute()) for name, path in paths.items() if path
    }
