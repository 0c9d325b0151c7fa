"""`rankwise wait`."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from rankwise_cli.commands import options
from rankwise_cli.errors import InputError
from rankwise_cli.output import say

if TYPE_CHECKING:
    from rankwise_operator.api.job import TrainingJob

TIMED_OUT = 124  # as for the program `timeout`


def wait(
    jobs: options.OptionalJobs = None,
    selector: options.Selector = None,
    timeout: Annotated[
        int | None, options.seconds_option(0, "Give up after this long. Default: never.")
    ] = None,
    until_held: Annotated[
        bool,
        typer.Option("--until-held", help="Count a held job as failed, and do not wait for it."),
    ] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Wait until jobs have finished.

    Exits 0 if all succeed, 1 if any fails or is deleted, 124 after the timeout, and 2 for bad input
    or trouble with the cluster.
    """
    from rankwise.protocol.messages import Phase
    from rankwise.text import plain
    from rankwise_cli.client.waiting import is_held
    from rankwise_cli.views.terminal import invocation
    from rankwise_operator.api.status import SUSPENDED

    chosen = options.names_or_selector(jobs, selector)
    client = options.connect(namespace, context, kubeconfig)
    found = chosen if isinstance(chosen, list) else client.jobs(False, say, chosen)
    if not found:
        raise InputError(f"no job in the namespace {client.namespace} matches {chosen}")
    last_said: dict[str, str] = {}

    def on_change(name: str, job: "TrainingJob | None") -> None:
        notice = ""
        if job is None:
            print(name, "was deleted", flush=True)
        elif job.status.is_final or (until_held and is_held(job)):
            print(plain(f"{name} {job.status.phase.lower()}: {job.status.message}"), flush=True)
        elif is_held(job):
            notice = f"{name} is held; waiting for `{invocation(client, 'sync', name)}`, or its end"
        elif job.status.phase == SUSPENDED and job.spec.suspend:
            notice = f"{name} is suspended; waiting for `{invocation(client, 'resume', name)}`"
        if notice and notice != last_said.get(name):
            say(notice)
        last_said[name] = notice

    try:
        seconds = math.inf if timeout is None else timeout
        ended = client.wait_all(found, seconds, until_held, on_change).values()
    except TimeoutError as error:
        for line in str(error).splitlines():
            say(f"after {timeout} s, {line}")
        raise typer.Exit(TIMED_OUT) from None
    raise typer.Exit(0 if all(job and job.status.phase == Phase.SUCCEEDED for job in ended) else 1)
