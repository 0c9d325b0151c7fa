"""`rankwise logs`."""

from typing import Annotated

import typer

from rankwise_cli.commands.options import (
    Context,
    Job,
    Kubeconfig,
    Namespace,
    connect,
    number_option,
)
from rankwise_cli.output import say


def logs(
    job: Job,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")
    ] = False,
    rank: Annotated[
        list[int] | None, number_option(0, "Only this rank's lines; may be repeated.")
    ] = None,
    node: Annotated[
        list[int] | None, number_option(0, "Only this node's lines, in any pod; may be repeated.")
    ] = None,
    attempt: Annotated[
        int | None, number_option(0, "Only this attempt's lines. The first attempt is 0.")
    ] = None,
    tail: Annotated[
        int | None, number_option(-1, "Only the last N lines, counted over all pods.")
    ] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Start each line with its time, in UTC.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the logs of all of a job's pods, merged."""
    from rankwise_cli.run.follow import warn_of_unfollowed_nodes

    client = connect(namespace, context, kubeconfig)
    found = client.status(job)
    status = found.status
    if follow and not (rank or node):
        warn_of_unfollowed_nodes(found)
    if status.attempt is None and not status.is_final:
        say(f"{job} has not started: {status.message or 'no operator has seen it yet'}")
    line, last = None, None if tail == -1 else tail
    for line in client.logs(
        found, follow, rank or [], attempt, last, nodes=node or [], on_wait=say
    ):
        stamp = f"{line.time:%Y-%m-%dT%H:%M:%S.%fZ} " if timestamps else ""
        print(stamp + line.text, flush=follow)
    if not line and tail != 0 and status.attempt is not None:
        lost = "; without outputPath, a pod's log is deleted with the pod, as at a suspension"
        say(f"no such output{'' if found.spec.output_path else lost}")
