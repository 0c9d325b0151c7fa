"""Where a job's logs and files are kept."""

from pathlib import PurePosixPath

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import Spec
from rankwise_operator.plan import names, volumes


def folder_name(job: TrainingJob) -> str:
    """The same in each placement, and in no other job unless that takes over from this one."""
    return job.spec.takes_over or names.lasting_name(job)


def folder(job: TrainingJob) -> str | None:
    """The job's own folder inside `spec.outputPath`."""
    path = job.spec.output_path
    return str(PurePosixPath(path, folder_name(job))) if path else None


def mistake(spec: Spec) -> str | None:
    """Why the spec cannot run on a cluster, though it can in local mode."""
    return volumes.relative_path({"outputPath": spec.output_path})


def volume_warning(job: TrainingJob, pod: Manifest, may_gain_mounts: bool = False) -> str | None:
    """Why this pod could not keep the job's logs and files, if its volumes show that."""
    return volumes.warning(job, pod, "output", folder(job), may_gain_mounts)
