"""`rankwise scale`."""

from typing import Annotated

import typer

from rankwise_cli.commands import options
from rankwise_cli.commands.options import Context, Job, Kubeconfig, Namespace, connect


def scale(
    job: Job,
    nodes: Annotated[int, typer.Argument(metavar="N", help="How many nodes it is to train on.")],
    min_nodes: options.MinNodes = None,
    spare_nodes: options.SpareNodes = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Change how many nodes a job trains on, even while it runs."""
    from rankwise_cli.client import size

    client = connect(namespace, context, kubeconfig)
    has_changed = client.scale(job, nodes, min_nodes, spare_nodes)
    wanted = size.describe(client.status(job).spec)
    print(f"{job} now asks for {wanted}" if has_changed else f"{job} already asks for {wanted}")
