"""`rankwise sync` and `rankwise restart`."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from rankwise_cli.commands.options import Context, Job, Kubeconfig, Namespace, connect, text_option
from rankwise_cli.output import say

if TYPE_CHECKING:
    from rankwise_cli.client import Client, Revised, TrainingJob


def sync(
    job: Job,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Do it again whenever a file is saved.")
    ] = False,
    include: Annotated[
        list[str] | None, text_option("PATH", "As for run. Default: what the job last had.")
    ] = None,
    exclude: Annotated[
        list[str] | None, text_option("PATTERN", "As for run. Default: what the job last had.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Ship the current folder again, and restart the job's ranks in their pods."""
    from rankwise_cli.client import pack, revisions, shipment

    client = connect(namespace, context, kubeconfig)
    found = client.status(job)
    last = shipment.recorded(found)
    rules = include or last.include, exclude or last.exclude
    archive = pack(".", *rules)
    revisions.check(found, client.pods(found), archive)
    for file in sorted(found.spec.files.keys() & set(archive.files)):
        say(f"the job's spec.files has a {file} too, which takes the place of this folder's")
    if not found.spec.failure_policy.hold_seconds:
        say(f"{job} has no --hold, so a mistake that uses up its restarts will fail it")
    if watch:
        _watch(client, found, *rules)
    else:
        _report(job, client.sync(job, archive, on_wait=functools.cache(say)))


def restart(
    job: Job, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Restart the job's ranks in their pods. That spends no restart."""
    client = connect(namespace, context, kubeconfig)
    _report(job, client.restart(job, on_wait=functools.cache(say)))


def _report(name: str, result: "Revised") -> None:
    for conflict in result.conflicts:
        say(conflict)
    if result.attempt is None:
        print(f"{name} has yet to start revision {result.revision}: {result.message}", flush=True)
    else:
        print(f"{name} runs revision {result.revision}, as attempt {result.attempt}", flush=True)


def _watch(
    client: "Client", job: "TrainingJob", include: Sequence[str], exclude: Sequence[str]
) -> None:
    name = job.metadata.name
    say("watching this folder; Ctrl-C leaves the job as it is")
    for result in client.sync_on_save(name, ".", include, exclude, on_note=say):
        _report(name, result)
    say(f"{name} has ended")
