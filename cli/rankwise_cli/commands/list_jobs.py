"""`rankwise list`."""

import enum
import time
from typing import Annotated

import typer

from rankwise_cli.commands.options import Context, Kubeconfig, Namespace, Selector, connect
from rankwise_cli.output import Format, say


class ListFormat(enum.StrEnum):
    JSON = "json"
    YAML = "yaml"
    WIDE = "wide"


def list_jobs(
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="List the jobs of every namespace.")
    ] = False,
    selector: Selector = None,
    output: Annotated[
        ListFormat | None,
        typer.Option(
            "--output",
            "-o",
            help="Print JSON or YAML, or with wide the metrics and the arguments that differ.",
        ),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """List jobs."""
    from rankwise_cli.views import listing, terminal

    client = connect(namespace, context, kubeconfig)
    wanted = ",".join(selector) if selector else None
    jobs, is_wide = client.jobs(all_namespaces, say, wanted), output == ListFormat.WIDE
    if output and not is_wide:
        items = [job.manifest() for job in jobs]
        terminal.dump({"apiVersion": "v1", "kind": "List", "items": items}, Format(output))
    elif jobs:
        terminal.show(
            listing.view(jobs, all_namespaces, time.time(), terminal.console().width, is_wide)
        )
    else:
        place = "" if all_namespaces else f" in the namespace {client.namespace}"
        say(f"no jobs{place}" + (f" match {wanted}" if wanted else ""))
