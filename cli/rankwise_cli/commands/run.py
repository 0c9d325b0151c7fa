"""`rankwise run`: its flags."""

from pathlib import Path
from typing import Annotated

import typer

from rankwise_cli.commands import options
from rankwise_cli.commands.options import connect, number_option, seconds_option, text_option


def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")] = None,
    file: Annotated[
        str | None, text_option("FILE", "A manifest, or - for stdin.", "--filename", "-f")
    ] = None,
    name: options.Name = None,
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
    exclude_machine: options.ExcludeMachine = None,
    restricted: options.Restricted = False,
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
        seconds_option(0, "After the last failure, keep the pods this long for shell and sync."),
    ] = None,
    hang_timeout: Annotated[
        int | None, seconds_option(1, "Fail an attempt that has stalled this long. Default: never.")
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
    fetch: Annotated[
        list[str] | None,
        text_option("PATH", "When the job ends, copy this file or folder of it to this machine."),
    ] = None,
    set_field: Annotated[
        list[str] | None,
        text_option("PATH=VALUE", "Set any field, as in spec.checkpoint.keep=5.", "--set"),
    ] = None,
    unset: Annotated[
        list[str] | None, text_option("PATH", "Remove a field, or an item of a list.")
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
    replace: Annotated[
        bool,
        typer.Option(
            "--replace", help="First stop the job of this name gracefully, and delete it."
        ),
    ] = False,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="With --replace, take over its checkpoints and outputs."),
    ] = False,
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
    from rankwise_cli.run.starting import Start, start

    overrides = Overrides(
        label=label or (),
        hold=hold,
        hang_timeout=hang_timeout,
        output_path=output_path,
        fetch=fetch or (),
        exclude_machine=exclude_machine or (),
        restricted=restricted and not local,  # here, it would only take the user's HOME away
        unset=unset or (),
        set=set_field or (),
    )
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
        overrides=overrides,
    )
    how = Start(
        file=file,
        code=code,
        include=include,
        exclude=exclude,
        local=local,
        detach=detach,
        dry_run=dry_run,
        replace=replace,
        resume=resume,
        fetch=fetch or (),
        result=result,
        output=output,
    )
    raise typer.Exit(
        start(flags, name, how, lambda own: connect(namespace or own, context, kubeconfig))
    )
