"""Starts the job of `rankwise run`: here, on a cluster, or only on paper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise_cli.errors import InputError
from rankwise_cli.manifests import flag_names
from rankwise_cli.manifests.flags import Flags
from rankwise_cli.manifests.validation import as_written, check_checkpoint_paths
from rankwise_cli.manifests.variables import warn_of_secrets
from rankwise_cli.output import Format, say
from rankwise_cli.run import follow, results, shipping
from rankwise_cli.signals import exiting_on_signals
from rankwise_cli.views.terminal import dump
from rankwise_operator.api.job import TrainingJob

if TYPE_CHECKING:
    from rankwise_cli.client import Archive, Client


@dataclass(frozen=True)
class Start:
    """The flags of `rankwise run` that say what to do with the job, and not what it is."""

    file: str | None
    code: bool | None
    include: list[str] | None
    exclude: list[str] | None
    local: bool
    detach: bool
    dry_run: bool
    replace: bool
    resume: bool
    fetch: Sequence[str]
    result: Path | None
    output: Format | None


def start(
    flags: Flags, name: str | None, how: Start, connect: Callable[[str | None], "Client"]
) -> int:
    """Returns the exit code. `connect` is given the namespace that the job names, if any."""
    job = flags.job(how.file, name)
    _check_combination(how, name)
    results.check_result_path(how.result, how.file)
    if how.local and not how.dry_run:
        return _run_locally(job, flags, how)
    archive = None if how.local else _prepare_for_cluster(job, flags, how)
    if how.dry_run:
        if how.replace:
            client = connect(job.metadata.namespace)
            job = client.replace(job, archive, how.resume, say, dry_run=True)
        for shipped in archive.files if archive else ():
            say(f"would ship {shipped}")
        dump(as_written(job), how.output or Format.YAML)
        return 0
    client = connect(job.metadata.namespace)
    with exiting_on_signals():  # so that a job whose upload is cut short gets deleted
        if how.replace:
            job = client.replace(job, archive, how.resume, say)
        else:
            job = client.submit(job, archive)
    if not how.detach:
        return follow.follow_to_end(client, job, how.result, how.fetch)
    if how.output:
        dump(job.manifest(), how.output)
    else:
        print(job.metadata.name)
    follow.say_job_continues(client, job)
    return 0


def _check_combination(how: Start, name: str | None) -> None:
    if how.detach and (how.local or how.result):
        raise InputError("--detach goes with neither --local nor --result; remove one")
    if how.output and not (how.dry_run or how.detach):
        raise InputError(
            "--output needs --dry-run or --detach; to save the finished job, use --result FILE"
        )
    if how.fetch and how.local:
        raise InputError("--fetch does not go with --local, which writes its files here anyway")
    if how.fetch and how.detach:
        raise InputError(
            "--fetch does not go with --detach, since this command copies the files; "
            "keep them with --output-path instead"
        )
    if "" in how.fetch:
        raise InputError("--fetch: is empty; name a file or a folder that the job writes")
    if how.resume and not how.replace:
        raise InputError(
            "--resume needs --replace; if it is a flag of your script, put it after the script"
        )
    if how.replace and how.local:
        raise InputError("--replace does not go with --local; stop the local run with Ctrl-C")
    if how.replace and not (name or how.file):
        raise InputError("--replace needs the --name of the job to replace")


def _prepare_for_cluster(job: TrainingJob, flags: Flags, how: Start) -> "Archive | None":
    """Checks what only a job on a cluster needs, and packs its code."""
    file = how.file
    if not job.spec.has_image:
        remedy = f"set spec.image in {file} to" if file else "give --image with"
        raise InputError(
            f"an image is required on a cluster; {remedy} any image that has python3 and your "
            "libraries, or add --local"
        )
    with flag_names.in_errors(flags.overrides.set_fields):
        check_checkpoint_paths(job, file or flag_names.SOURCE)
    warn_of_secrets(flags.env)
    ships_code = not file if how.code is None else how.code
    return shipping.pack_code(job, ships_code, how.include, how.exclude)


def _run_locally(job: TrainingJob, flags: Flags, how: Start) -> int:
    from rankwise_cli.local.run import run_locally
    from rankwise_cli.local.supervisor import Hooks

    with flag_names.in_errors(flags.overrides.set_fields):
        supervisor = run_locally(job, how.file or flag_names.SOURCE, Hooks())
    if results.report_outcome(supervisor.job, how.result):
        return 0
    return 128 + supervisor.signals[0] if supervisor.signals else 1
