"""Where a job's logs and files are kept."""

from pathlib import PurePosixPath

from rankwise_operator.api.job import TrainingJob
from rankwise_operator.plan import names


def folder_name(job: TrainingJob) -> str:
    """The same in each placement, and in no other job unless that takes over from this one."""
    return job.spec.takes_over or names.lasting_name(job)


def folder(job: TrainingJob) -> str | None:
    """The job's own folder inside `spec.outputPath`."""
    path = job.spec.output_path
    return str(PurePosixPath(path, folder_name(job))) if path else None
