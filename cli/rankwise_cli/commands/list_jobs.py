"""`rankwise list`."""

import time
from typing import Annotated

import typer

from rankwise_cli.commands.options import Context, Kubeconfig, Namespace, Output, connect
from rankwise_cli.output import say


def list_jobs(
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="List the jobs of every namespace.")
    ] = False,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List jobs."""
    from rankwise_cli.views import listing, terminal

    client = connect(namespace, context, kubeconfig)
    jobs = client.jobs(all_namespaces, on_unreadable=say)
    if output:
        items = [job.manifest() for job in jobs]
        terminal.dump({"apiVersion": "v1", "kind": "List", "items": items}, output)
    elif jobs:
        terminal.show(listing.view(jobs, all_namespaces, time.time(), terminal.console().width))
    else:
        say("no jobs" if all_namespaces else f"no jobs in the namespace {client.namespace}")
