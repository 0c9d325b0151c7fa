"""Converts between a manifest and a validated TrainingJob."""

from typing import Any

from pydantic import ValidationError

from rankwise_cli.errors import InputError
from rankwise_cli.output import say
from rankwise_operator.api import problems
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.plan import checkpoints, command, gangs, outputs
from rankwise_operator.plan.template import pod_template

MAX_PROBLEMS = 20  # how many of a manifest's mistakes are reported at once


def validate(document: dict[str, Any], source: str) -> TrainingJob:
    """Returns the job, or raises InputError with `source`, such as a file, before each problem."""
    try:
        # A manifest saved from a cluster has a status, which says nothing about this run.
        job = TrainingJob.model_validate(document | {"status": None})
    except ValidationError as error:
        found = problems.describe(error)[:MAX_PROBLEMS]
        raise InputError(*(f"{source}: {problem}" for problem in found)) from None
    if mistake := command.mistake(job.spec) or gangs.mistake(job):
        raise InputError(f"{source}: {mistake}")
    return job


def check_checkpoint_paths(job: TrainingJob, source: str, pod: Manifest | None = None) -> None:
    """For a job that is to run on a cluster: refuses a relative path, and warns of a bad volume.

    That goes for `outputPath` too. `pod` is one of the job's pods with its profile, if the caller
    knows that.
    """
    if mistake := checkpoints.mistake(job.spec) or outputs.mistake(job.spec):
        raise InputError(f"{source}: {mistake}")
    may_gain_mounts = pod is None and job.spec.profile != ""
    for volume_warning in checkpoints.volume_warning, outputs.volume_warning:
        if warning := volume_warning(job, pod or pod_template(job, ""), may_gain_mounts):
            say(warning)


def as_written(job: TrainingJob) -> Manifest:
    """Returns the job's manifest, without defaults and without the fields that a cluster adds."""
    kept = {"name", "namespace", "labels", "annotations"}
    parts: Any = {"api_version": True, "kind": True, "metadata": kept, "spec": True}
    return job.model_dump(mode="json", by_alias=True, exclude_unset=True, include=parts)
