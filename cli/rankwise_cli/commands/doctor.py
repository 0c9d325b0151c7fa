"""`rankwise doctor`."""

import contextlib
import dataclasses
from typing import Annotated

import typer

from rankwise_cli.commands import options
from rankwise_cli.commands.options import connect, number_option, text_option
from rankwise_cli.errors import InputError, NoCluster

# Enough to wait in a queue for a while, and to pull a large image.
DEFAULT_TIMEOUT_SECONDS = 1200


def doctor(
    ranks: Annotated[
        int | None, number_option(1, "How many ranks would run here. Default: one per GPU.")
    ] = None,
    gpus: Annotated[
        int, number_option(0, "How many GPUs there should be here, or on each node of a test job.")
    ] = 0,
    cluster: Annotated[
        bool | None,
        typer.Option(
            "--cluster/--local",
            help="Check only the cluster, or only this machine. "
            "Default: both, if there is a cluster.",
        ),
    ] = None,
    nodes: Annotated[int | None, number_option(1, "Run a test job on this many pods.")] = None,
    image: Annotated[
        str | None, text_option("IMAGE", "Run a test job in this image, which needs PyTorch.")
    ] = None,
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
    exclude_machine: options.ExcludeMachine = None,
    restricted: options.Restricted = False,
    buffer_mib: Annotated[
        int | None, number_option(1, "The size of a timed all-reduce. Default: 256, or 8 on CPUs.")
    ] = None,
    no_restart: Annotated[
        bool, typer.Option("--no-restart", help="Save time by not testing a crash and restart.")
    ] = False,
    timeout: Annotated[
        int | None,
        number_option(
            1, f"Seconds for the test job, waiting included. Default: {DEFAULT_TIMEOUT_SECONDS}."
        ),
    ] = None,
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Check this machine and the cluster. Exits 1 if a job could not start.

    With --nodes or --image, run a short test job instead, on the cluster or with --local here. It
    measures the GPUs, the network and a restart, names what is slow, and exits 1 on a fault.
    """
    from rankwise_cli.manifests.flags import Flags
    from rankwise_cli.manifests.overrides import Overrides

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
        overrides=Overrides(
            exclude_machine=exclude_machine or (), restricted=restricted and cluster is not False
        ),
    )
    if nodes is not None or image is not None:
        from rankwise_cli.doctor import job
        from rankwise_cli.doctor.run import run_test_job
        from rankwise_cli.manifests.variables import warn_of_secrets

        is_local, timeout = cluster is False, timeout or DEFAULT_TIMEOUT_SECONDS
        if ranks:
            raise InputError("--ranks does not go with a test job; give --procs, for each node")
        if not (image or is_local):
            raise InputError("the test job needs an image with PyTorch; give --image, or --local")
        test_job = job.build(
            dataclasses.replace(flags, gpus=gpus), buffer_mib, timeout, restarts=not no_restart
        )
        if not is_local:
            warn_of_secrets(flags.env)
        client = None if is_local else connect(namespace, context, kubeconfig)
        raise typer.Exit(run_test_job(test_job, client, timeout, output))
    if flags != Flags() or buffer_mib or no_restart or timeout or output:
        raise InputError(
            "some of these flags are for a test job; add --nodes or --image to run one"
        )

    from rankwise_cli.doctor.machine import check_machine

    can_start = bool(cluster) or check_machine(ranks, gpus)
    if cluster or (cluster is None and not (ranks or gpus)):
        from rankwise_cli.doctor.cluster import check_cluster

        # To have no cluster is an error only if --cluster asked for one.
        with contextlib.suppress(*(() if cluster else (NoCluster,))):
            can_start &= check_cluster(connect(namespace, context, kubeconfig))
    raise typer.Exit(0 if can_start else 1)
