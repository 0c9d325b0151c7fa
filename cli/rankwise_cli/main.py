"""The commands. Each imports what it needs when it runs, so that `--help` stays quick."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankwise import __version__
from rankwise_cli.messages import ClusterError, InputError, say
from rankwise_cli.options import (
    Context,
    Cpu,
    Env,
    File,
    Gang,
    Job,
    Jobs,
    Kubeconfig,
    Memory,
    Namespace,
    Output,
    Prepare,
    Procs,
    Profile,
    Queue,
    Secret,
    Volume,
    number,
    text,
)

if TYPE_CHECKING:
    from rankwise_cli.client import Client

# Enough to wait in a queue for a while, and to pull a large image.
DOCTOR_SECONDS = 1200

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def rankwise(
    ctx: typer.Context,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Multi-node PyTorch training on Kubernetes, or on this machine."""
    # As with kubectl, these can stand before the command too.
    given = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    ctx.default_map = {str(ctx.invoked_subcommand): {k: v for k, v in given.items() if v}}
    logging.basicConfig(level=logging.ERROR, format="rankwise: %(message)s")  # a login plugin's
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")
    ctx.with_resource(_refusing())


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")] = None,
    file: Annotated[
        str | None, text("FILE", "A manifest, or - for stdin.", "--filename", "-f")
    ] = None,
    name: Annotated[str | None, text("NAME", "Default: the script's, and a suffix.")] = None,
    image: Annotated[str | None, text("IMAGE", "Any with python3 and your libraries.")] = None,
    nodes: Annotated[int | None, number(1, "How many pods. Default: 1.")] = None,
    gpus: Annotated[int | None, number(0, "GPUs for each node.")] = None,
    procs: Procs = None,
    cpu: Cpu = None,
    memory: Memory = None,
    env: Env = None,
    secret: Secret = None,
    volume: Volume = None,
    queue: Queue = None,
    gang: Gang = None,
    profile: Profile = None,
    prepare: Prepare = None,
    per_node: Annotated[
        bool, typer.Option("--per-node", help="The command starts the ranks itself.")
    ] = False,
    max_restarts: Annotated[int | None, number(0, "Default: 3.")] = None,
    code: Annotated[
        bool | None,
        typer.Option(help="Ship the current folder. Default: with flags, not with a manifest."),
    ] = None,
    include: Annotated[
        list[str] | None, text("PATH", "Ship it although it is ignored or secret.")
    ] = None,
    exclude: Annotated[list[str] | None, text("PATTERN", "As a line of .gitignore.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine.")] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Do not follow it.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the job, and what would be shipped.")
    ] = False,
    result: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the final job here, as JSON.")
    ] = None,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Run a job, from a manifest or from flags and a command.

    Exits 0 if it succeeds, 1 if it fails, and 2 for bad input or trouble with the cluster.
    """
    from rankwise_cli import results
    from rankwise_cli.flags import Flags

    flags = Flags(
        *(command or [], image, nodes, gpus, procs, cpu, memory, env or [], secret or []),
        *(volume or [], queue, gang, profile, prepare, per_node, max_restarts),
    )
    job = flags.job(file, name)
    if detach and (local or result):
        raise InputError("--detach goes with neither --local nor --result; remove one")
    if output and not (dry_run or detach):
        raise InputError("--output needs --dry-run or --detach; for the end, use --result FILE")
    results.check(result, file)
    if local and not dry_run:
        from rankwise_cli.local.run import run_locally

        raise typer.Exit(run_locally(job, file or "the flags", result))
    from rankwise_cli import remote
    from rankwise_cli.views.terminal import dump

    archive = None
    if not local:
        archive = remote.prepare(job, not file if code is None else code, include, exclude)
    if dry_run:
        raise typer.Exit(remote.rehearse(job, archive, output))
    client = _client(namespace or job.metadata.namespace, context, kubeconfig)
    job = client.submit(job, archive)
    if detach:
        dump(job.manifest(), output) if output else print(job.metadata.name)
        raise typer.Exit(remote.leave(client, job))
    raise typer.Exit(remote.attend(client, job, result))


@app.command("list")
def list_jobs(
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A")] = False,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List jobs."""
    from rankwise_cli.commands import list_jobs

    list_jobs(_client(namespace, context, kubeconfig), everywhere, output)


@app.command()
def status(
    job: Job,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Until the job ends.")] = False,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show a job's progress, nodes and attempts."""
    from rankwise_cli.commands import status

    status(_client(namespace, context, kubeconfig), job, watch, output)


@app.command()
def logs(
    job: Job,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    rank: Annotated[list[int] | None, number(0, "Only this rank's; may be repeated.")] = None,
    attempt: Annotated[int | None, number(0, "Only this attempt's, counted from 0.")] = None,
    tail: Annotated[int | None, number(-1, "Only the last lines, of all nodes together.")] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="In UTC.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the logs of all of a job's nodes, merged."""
    from rankwise_cli.commands import logs

    client = _client(namespace, context, kubeconfig)
    logs(client, job, follow, rank or [], attempt, None if tail == -1 else tail, timestamps)


@app.command()
def why(
    job: Job,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Say why a job is waiting, stalled or failed."""
    from rankwise_cli.commands import why

    why(_client(namespace, context, kubeconfig), job, output)


@app.command()
def stacks(
    job: Job,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show where each rank is right now, the odd one first."""
    from rankwise_cli.commands import stacks

    stacks(_client(namespace, context, kubeconfig), job, output)


@app.command()
def suspend(
    jobs: Jobs, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Stop jobs gracefully and free their GPUs."""
    _for_each(jobs, _client(namespace, context, kubeconfig).suspend, "is being suspended")


@app.command()
def resume(
    jobs: Jobs, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Run suspended jobs again."""
    _for_each(jobs, _client(namespace, context, kubeconfig).resume, "is being resumed")


@app.command()
def delete(
    jobs: Jobs, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Delete jobs, with their logs and code."""
    _for_each(jobs, _client(namespace, context, kubeconfig).delete, "is deleted")


@app.command("import")
def import_jobs(
    file: File,
    runtime: Annotated[
        str | None, text("FILE", "A TrainJob's runtime. Default: the same file, or the cluster.")
    ] = None,
    entrypoint: Annotated[
        str | None, text("COMMAND", "The image's own, for a container that has no command.")
    ] = None,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print a Kubeflow PyTorchJob or TrainJob as a TrainingJob."""
    from rankwise_cli.importers import import_file

    def connect(its_own: str | None) -> "Client":
        return _client(namespace or its_own, context, kubeconfig)

    print(import_file(file, runtime, entrypoint, connect, output), end="")


@app.command()
def render(
    file: File,
    values: Annotated[str | None, text("FILE", "The chart's values, which shape the pods.")] = None,
) -> None:
    """Print the objects that the operator would create, as YAML."""
    from rankwise_cli.render import render_jobs

    print(render_jobs(file, values), end="")


@app.command()
def doctor(
    ranks: Annotated[
        int | None, number(1, "How many would run here; default: one per GPU.")
    ] = None,
    gpus: Annotated[
        int, number(0, "How many GPUs there should be here, or on each node of a test job.")
    ] = 0,
    cluster: Annotated[
        bool | None,
        typer.Option("--cluster/--local", help="Only that. Default: both, if there is a cluster."),
    ] = None,
    nodes: Annotated[int | None, number(1, "Run a test job on this many pods.")] = None,
    image: Annotated[str | None, text("IMAGE", "Run a test job in it; needs PyTorch.")] = None,
    procs: Procs = None,
    cpu: Cpu = None,
    memory: Memory = None,
    env: Env = None,
    secret: Secret = None,
    volume: Volume = None,
    queue: Queue = None,
    gang: Gang = None,
    profile: Profile = None,
    prepare: Prepare = None,
    buffer_mib: Annotated[
        int | None, number(1, "The size of a timed all-reduce. Default: 256, or 8 on CPUs.")
    ] = None,
    no_restart: Annotated[
        bool, typer.Option("--no-restart", help="Do not test a crash and restart; it is quicker.")
    ] = False,
    timeout: Annotated[
        int | None,
        number(1, f"Seconds for the test job, waiting included. Default: {DOCTOR_SECONDS}."),
    ] = None,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check this machine and the cluster. Exits 1 if a job could not start.

    With --nodes or --image, run a short test job instead, on the cluster or with --local here. It
    measures the GPUs, the network and a restart, names what is slow, and exits 1 on a fault.
    """
    from rankwise_cli.flags import Flags

    flags = Flags(
        image=image,
        nodes=nodes,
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
    )
    if nodes is not None or image is not None:
        from rankwise_cli.doctor import job
        from rankwise_cli.doctor.run import run_test_job

        is_local, timeout = cluster is False, timeout or DOCTOR_SECONDS
        if ranks:
            raise InputError("--ranks does not go with a test job; give --procs, for each node")
        if not (image or is_local):
            raise InputError("the test job needs an image with PyTorch; give --image, or --local")
        test_job = job.build(
            dataclasses.replace(flags, gpus=gpus), buffer_mib, timeout, restarts=not no_restart
        )
        client = None if is_local else _client(namespace, context, kubeconfig)
        raise typer.Exit(run_test_job(test_job, client, timeout, output))
    if flags != Flags() or buffer_mib or no_restart or timeout or output:
        raise InputError(
            "some of these flags are for a test job; add --nodes or --image to run one"
        )
    from rankwise_cli.doctor.machine import examine
    from rankwise_cli.messages import NoCluster

    is_fit = bool(cluster) or examine(ranks, gpus)
    if cluster or (cluster is None and not (ranks or gpus)):
        from rankwise_cli.doctor.cluster import check_cluster

        with contextlib.suppress(*(() if cluster else (NoCluster,))):
            is_fit &= check_cluster(_client(namespace, context, kubeconfig))
    raise typer.Exit(0 if is_fit else 1)


def _client(namespace: str | None, context: str | None, kubeconfig: str | None) -> "Client":
    from rankwise_cli.client import Client

    return Client(namespace, context, kubeconfig)


def _for_each(jobs: list[str], act: Callable[[str], None], outcome: str) -> None:
    """One job's trouble does not keep the others from their turn."""
    problems = []
    for job in jobs:
        try:
            act(job)
            print(job, outcome)
        except (InputError, ClusterError) as error:
            problems.append(str(error))
    if problems:
        raise InputError(*dict.fromkeys(problems))


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (InputError, ClusterError) as error:
        for problem in error.args:
            say(problem)
        raise typer.Exit(2) from None
