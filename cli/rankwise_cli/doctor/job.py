"""The TrainingJob that `rankwise doctor --nodes` runs."""

import dataclasses
import secrets
from importlib import resources

from rankwise_cli.doctor import benchmark
from rankwise_cli.doctor.benchmark.records import CRASH_EXIT_CODE, MACHINE_VARIABLE
from rankwise_cli.errors import InputError
from rankwise_cli.manifests.flags import Flags
from rankwise_cli.manifests.validation import as_written, validate
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Failure

PACKAGE = "benchmark"
# Longer than NCCL takes to start on a large job, and than a first import from a cold disk.
HANG_SECONDS = 180
# The job's own deadlines only matter if the CLI has gone, so they come after the CLI's.
DEADLINE_MARGIN_SECONDS = 60
# Long enough for the CLI to read the logs of a large job that has ended.
TTL_SECONDS = 300


def build(flags: Flags, buffer_mib: int | None, timeout: int, restarts: bool = True) -> TrainingJob:
    """The user's flags choose the image and the place. The command and the policy are ours."""
    if flags.procs and flags.procs < (flags.gpus or 0):
        raise InputError("--procs is less than --gpus, so some GPUs would go untested; remove it")
    command = ["python3", "-m", PACKAGE, f"--gpus={flags.gpus or 0}"]
    command += [f"--buffer-mib={buffer_mib}"] if buffer_mib else []
    command += [f"--standby-seconds={timeout // 4}"] if restarts else []
    name = f"rankwise-doctor-{secrets.token_hex(3)}"
    manifest = as_written(dataclasses.replace(flags, command=command).job(None, name))
    machine = {"name": MACHINE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    manifest["spec"] |= {
        "files": _files(),
        "env": [*manifest["spec"].get("env", []), machine],
        # The one restart is for the staged crash. A lost pod or GPU is a finding, not to be hidden.
        "failurePolicy": {
            "maxRestarts": 1 if restarts else 0,
            "warmRestart": restarts,
            "maxDisruptions": 0,
            "hangTimeoutSeconds": HANG_SECONDS,
        },
        "startDeadlineSeconds": timeout + DEADLINE_MARGIN_SECONDS,
        "activeDeadlineSeconds": timeout + DEADLINE_MARGIN_SECONDS,
        "ttlSecondsAfterFinished": TTL_SECONDS,
    }
    return validate(manifest, "the flags")


def staged_crash(job: TrainingJob) -> Failure | None:
    return next(filter(_is_staged, job.status.failures), None)


def real_failure(job: TrainingJob) -> Failure | None:
    """The first failure that the job did not stage."""
    return next((failure for failure in job.status.failures if not _is_staged(failure)), None)


def _is_staged(failure: Failure) -> bool:
    return failure.attempt == 0 and failure.exit_code == CRASH_EXIT_CODE


def _files() -> dict[str, str]:
    sources = (file for file in resources.files(benchmark).iterdir() if file.name.endswith(".py"))
    return {f"{PACKAGE}/{file.name}": file.read_text("utf-8") for file in sources}
