"""`rankwise status`."""

import itertools
import time
from typing import Annotated

import typer

from rankwise_cli.commands.options import Context, Job, Kubeconfig, Namespace, Output, connect


def status(
    job: Job,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep updating until the job ends.")
    ] = False,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show a job's progress, nodes and attempts."""
    from rankwise_cli.client.snapshot import poll_snapshots
    from rankwise_cli.views import terminal
    from rankwise_cli.views.status import view

    client = connect(namespace, context, kubeconfig)
    snapshots = itertools.islice(poll_snapshots(client, job), None if watch else 1)
    if output:
        for number, snapshot in enumerate(snapshots):
            terminal.dump(snapshot.data(), output, is_first=not number)
    elif watch:
        terminal.animate(view(snapshot, time.time()) for snapshot in snapshots)
    else:
        terminal.show(view(next(snapshots), time.time()))
