"""`rankwise shell`, `port-forward` and `cp`."""

import re
import signal
import sys
from typing import Annotated

import typer

from rankwise_cli.commands import options
from rankwise_cli.commands.options import Context, Job, Kubeconfig, Namespace, connect
from rankwise_cli.errors import InputError
from rankwise_cli.output import say
from rankwise_cli.signals import exiting_on_signals

Node = Annotated[int, options.number_option(0, "Which of the job's nodes.")]
_MAX_PORT = 65535


def _complete_side(ctx: typer.Context, incomplete: str) -> list[str]:
    """Offers `JOB:`. If there is none, the shell offers local files."""
    return [f"{name}:" for name in options._complete_job_name(ctx, incomplete)]


def shell(
    job: Job,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]")] = None,
    node: Node = 0,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Open a shell in a job's working folder, or run a command there.

    Exits with the command's own code.
    """
    from rankwise_cli.client.nodes import NotRunning

    client = connect(namespace, context, kubeconfig)
    try:
        with exiting_on_signals():
            code = client.shell(job, command or (), node, sys.stdin.buffer if sys.stdin else None)
    except NotRunning as error:
        remedy = "a shell needs one; `rankwise run --hold` keeps a job's pods after a failure"
        raise InputError(f"{error}; {remedy}") from None
    if code == 128 + signal.SIGKILL:
        say("the command was killed, as happens when its pod ends or runs out of memory")
    raise typer.Exit(code)


def port_forward(
    job: Job,
    ports: Annotated[list[str], typer.Argument(metavar="[LOCAL:]PORT...")],
    node: Node = 0,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Forward local ports to a job, until it ends.

    It follows the node from pod to pod. With :PORT, it picks a free local port.
    """
    pairs = [_port_pair(word) for word in ports]
    if len(wanted := dict(pairs)) < len(pairs):
        raise InputError("two ports have the same local port; give each its own, as LOCAL:PORT")
    client = connect(namespace, context, kubeconfig)
    with client.port_forward(job, wanted, node, say) as forwarder:
        for local, port in forwarder.ports.items():
            print(f"127.0.0.1:{local} leads to port {port} of {job}'s node {node}", flush=True)
        say(f"{job} has {forwarder.wait().status.phase.lower()}")


def _port_pair(word: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", word):
        port = int(match[2])
        local = port if match[1] is None else int(match[1] or 0)
        if port and max(local, port) <= _MAX_PORT:
            return local, port
    raise InputError(f"{word!r} is no port; write 6006, or 8000:6006 for another local port")


def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", autocompletion=_complete_side)],
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", autocompletion=_complete_side)
    ],
    node: Node = 0,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Copy a file or a folder from or to a job.

    One side is JOB:PATH, where a relative PATH starts from the job's working folder. Once the pods
    are gone, it reads from the job's output folder or volume.
    """
    from rankwise_cli.views.copies import say_copied

    (from_job, source), (to_job, destination) = _side(source), _side(destination)
    if bool(from_job) == bool(to_job):
        raise InputError(
            "exactly one side must be JOB:PATH, as in `rankwise cp gpt:model.pt .`; "
            "start a local name that has a colon with ./"
        )
    client = connect(namespace, context, kubeconfig)
    with exiting_on_signals():
        if from_job:
            say_copied(client.download(from_job, source, destination, node, say))
        else:
            say_copied(client.upload(to_job, source, destination, node))


def _side(word: str) -> tuple[str, str]:
    """The job and the path. The job is empty for a local path."""
    job, colon, path = options._job_name(word).partition(":")
    return (job, path) if colon and job and "/" not in job else ("", word)
