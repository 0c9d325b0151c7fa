"""The end of `rankwise run`: reports the job's outcome, and writes `--result`."""

import json
import os
from pathlib import Path

from rankwise.protocol.messages import Phase
from rankwise_cli.client import checkpoints, left_out
from rankwise_cli.errors import InputError
from rankwise_cli.output import say
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Progress
from rankwise_operator.decide.progress import NOT_FINITE, not_finite_lines
from rankwise_operator.decide.work import resumption


def check_result_path(result: Path | None, file: str | None) -> None:
    """Refuses a `--result` that cannot be written, before the job is started."""
    if not result:
        return
    target = result if result.exists() else result.parent
    if result.is_dir() or not result.parent.is_dir() or not os.access(target, os.W_OK):
        raise InputError(f"--result: cannot write {result}; name a file in a writable folder")
    if file and file != "-" and result.exists() and result.samefile(file):
        raise InputError(f"--result: {result} is the manifest itself; name another file")


def report_outcome(job: TrainingJob, result: Path | None) -> bool:
    """Prints the outcome and writes `result`. Returns whether the job has succeeded."""
    has_succeeded = job.status.phase == Phase.SUCCEEDED
    for failure in job.status.failures:
        verdict, resumed = failure.verdict(), resumption(failure)
        if has_succeeded:
            say(f"attempt {verdict.attempt} failed ({verdict.cause}): {verdict.with_hint}")
        if resumed:
            say(f"after attempt {verdict.attempt}: {resumed}")
    for warning in job.status.warnings or []:
        say(f"warning ({warning.reason}): {warning.message}")
    for line in not_finite_lines(job.status.progress or Progress()):
        say(f"warning ({NOT_FINITE}): {line}")
    if start_from := checkpoints.advice(job.status):
        say(start_from)
    say(f"{job.metadata.name} {job.status.phase.lower()}: {job.status.message}")
    for failure in () if has_succeeded else job.status.failures[-1:]:
        if advice := left_out.advice(job, failure):
            say(advice)
    try:
        if result:
            result.write_text(json.dumps(job.manifest(), indent=2) + "\n")
    except OSError as error:
        raise InputError(f"--result: cannot write {result}: {error.strerror}") from None
    return has_succeeded
