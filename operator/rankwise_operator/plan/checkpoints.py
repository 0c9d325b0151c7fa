"""Where a job's checkpoints go, and what is wrong with that place."""

from pathlib import PurePosixPath

from rankwise.protocol.config import CheckpointConfig
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import Spec
from rankwise_operator.plan import names, volumes


def folder(job: TrainingJob) -> str | None:
    """The job's own folder. Its name is the same in each placement, and in no other job."""
    path = job.spec.checkpoint and job.spec.checkpoint.path
    return str(PurePosixPath(path, names.lasting_name(job))) if path else None


def for_worker(job: TrainingJob) -> CheckpointConfig | None:
    if (wanted := job.spec.checkpoint) is None:
        return None
    return CheckpointConfig(folder(job), wanted.every_seconds, wanted.keep, wanted.start_from)


def mistake(spec: Spec) -> str | None:
    """Why the spec cannot run on a cluster, though it can in local mode."""
    if not (wanted := spec.checkpoint):
        return None
    return volumes.relative_path(
        {"checkpoint.path": wanted.path, "checkpoint.from": wanted.start_from}
    )


def volume_warning(job: TrainingJob, pod: Manifest, may_gain_mounts: bool = False) -> str | None:
    """Why this pod could not keep the job's checkpoints, if its volumes show that."""
    return volumes.warning(job, pod, "checkpoint", folder(job), may_gain_mounts)
