"""`rankwise run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankwise_cli.commands import options
from rankwise_cli.commands.options import connect, number_option, text_option
from rankwise_cli.errors import InputError
from rankwise_cli.output import Format, say

if TYPE_CHECKING:
    from rankwise_operator.api.job import TrainingJob


def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")] = None,
    file: Annotated[
        str | None, text_option("FILE", "A manifest, or - for stdin.", "--filename", "-f")
    ] = None,
    name: Annotated[
        str | None, text_option("NAME", "The job's name. Default: the script's, with a suffix.")
    ] = None,
    label: Annotated[
        list[str] | None,
        text_option("KEY=VALUE", "Label the job, for the -l of list, wait and delete."),
    ] = None,
    image: Annotated[
        str | None, text_option("IMAGE", "Any image that has python3 and your libraries.")
    ] = None,
    nodes: Annotated[
        int | None, number_option(1, "How many nodes. Default: torchrun's --nnodes, or 1.")
    ] = None,
    min_nodes: options.MinNodes = None,
    spare_nodes: options.SpareNodes = None,
    gpus: Annotated[int | None, number_option(0, "GPUs for each node.")] = None,
    procs: options.Procs = None,
    cpu: options.Cpu = None,
    memory: options.Memory = None,
    env: options.Env = None,
    secret: options.Secret = None,
    volume: options.Volume = None,
    queue: options.Queue = None,
    gang: options.Gang = None,
    profile: options.Profile = None,
    prepare: options.Prepare = None,
    per_node: Annotated[
        bool,
        typer.Option("--per-node", help="Run the command once per node; it starts the ranks."),
    ] = False,
    max_restarts: Annotated[
        int | None, number_option(0, "How often to restart after a failure. Default: 3.")
    ] = None,
    hold: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="After the last failure, keep the pods this long for shell and sync.",
        ),
    ] = None,
    lease_seconds: Annotated[
        int | None, number_option(5, "Seconds out of touch until a pod is lost. Default: 15.")
    ] = None,
    checkpoint: Annotated[
        str | None,
        text_option("PATH", "Resume after failures, and write checkpoints in this shared folder."),
    ] = None,
    checkpoint_from: Annotated[
        str | None, text_option("PATH", "Start from an earlier job's folder of checkpoints.")
    ] = None,
    resume_arg: Annotated[
        list[str] | None,
        text_option("ARG", "Add this to the command once there is something to resume from."),
    ] = None,
    output_path: Annotated[
        str | None,
        text_option("PATH", "Keep the job's logs and files in this shared folder."),
    ] = None,
    code: Annotated[
        bool | None,
        typer.Option(help="Ship the current folder. Default: yes, unless -f is given."),
    ] = None,
    include: Annotated[
        list[str] | None,
        text_option("PATH", "Ship this path even if it is ignored or looks like a secret."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        text_option("PATTERN", "Do not ship what matches, as in .gitignore."),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine.")] = False,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Submit the job and do not follow its logs.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the job, and what would be shipped.")
    ] = False,
    result: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the final job here, as JSON.")
    ] = None,
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Run a job, from a manifest or from flags and a command.

    Exits 0 if it succeeds, 1 if it fails, and 2 for bad input or trouble with the cluster.
    """
    from rankwise_cli.manifests.flags import Flags
    from rankwise_cli.manifests.overrides import Overrides
    from rankwise_cli.run import results

    flags = Flags(
        command=command or [],
        image=image,
        nodes=nodes,
        min_nodes=min_nodes,
        spare_nodes=spare_nodes,
        gpus=gpus,
        procs=procs,
        cpu=cpu,
        memory=memory,
        env=env or [],
        secret=secret or [],
        volume=volume or [],
        queue=queue,
        gang=gang,
        profile=profile,
        prepare=prepare,
        per_node=per_node,
        max_restarts=max_restarts,
        lease_seconds=lease_seconds,
        resume_arg=resume_arg or [],
        checkpoint=checkpoint,
        checkpoint_from=checkpoint_from,
        overrides=Overrides(label=label or (), hold=hold, output_path=output_path),
    )
    job = flags.job(file, name)
    if detach and (local or result):
        raise InputError("--detach goes with neither --local nor --result; remove one")
    if output and not (dry_run or detach):
        raise InputError(
            "--output needs --dry-run or --detach; to save the finished job, use --result FILE"
        )
    results.check_result_path(result, file)
    if local and not dry_run:
        raise typer.Exit(_run_locally(job, file, result))

    from rankwise_cli.manifests import flag_names
    from rankwise_cli.manifests.validation import as_written, check_checkpoint_paths
    from rankwise_cli.run import follow, shipping
    from rankwise_cli.views.terminal import dump

    archive = None
    if not local:
        if not job.spec.has_image:
            remedy = f"set spec.image in {file} to" if file else "give --image with"
            raise InputError(
                f"an image is required on a cluster; {remedy} any image that has python3 and your "
                "libraries, or add --local"
            )
        with flag_names.in_errors():
            check_checkpoint_paths(job, file or flag_names.SOURCE)
        archive = shipping.pack_code(job, not file if code is None else code, include, exclude)
    if dry_run:
        for shipped in archive.files if archive else ():
            say(f"would ship {shipped}")
        dump(as_written(job), output or Format.YAML)
        return
    client = connect(namespace or job.metadata.namespace, context, kubeconfig)
    job = client.submit(job, archive)
    if not detach:
        raise typer.Exit(follow.follow_to_end(client, job, result))
    if output:
        dump(job.manifest(), output)
    else:
        print(job.metadata.name)
    follow.say_job_continues(client, job)


def _run_locally(job: "TrainingJob", file: str | None, result: Path | None) -> int:
    """Runs the job on this machine and returns the exit code."""
    from rankwise_cli.local.run import run_locally
    from rankwise_cli.local.supervisor import Hooks
    from rankwise_cli.manifests import flag_names
    from rankwise_cli.run import results

    with flag_names.in_errors():
        supervisor = run_locally(job, file or flag_names.SOURCE, Hooks())
    if results.report_outcome(supervisor.job, result):
        return 0
    return 128 + supervisor.signals[0] if supervisor.signals else 1
