"""The options and arguments that several commands share."""

import contextlib
import re
from typing import TYPE_CHECKING, Annotated

import typer

from rankwise_cli.errors import ClusterError, InputError
from rankwise_cli.output import Format

if TYPE_CHECKING:
    from rankwise_cli.client import Client


def text_option(metavar: str, help: str, *names: str) -> object:
    return typer.Option(*names, metavar=metavar, help=help)


def number_option(minimum: int, help: str) -> object:
    return typer.Option(min=minimum, metavar="N", help=help)


def seconds_option(minimum: int, help: str) -> object:
    return typer.Option(min=minimum, metavar="SECONDS", help=help)


def connect(namespace: str | None, context: str | None, kubeconfig: str | None) -> "Client":
    """Returns a client for the cluster and namespace that these three options choose."""
    from rankwise_cli.client import Client

    return Client(namespace, context, kubeconfig)


def names_or_selector(jobs: list[str] | None, selector: list[str] | None) -> list[str] | str:
    """The names, or else one selector that demands all that each `-l` does."""
    if bool(jobs) == bool(selector):
        raise InputError("give either the names of jobs, or -l with a label selector")
    return jobs or ",".join(selector or [])


def _job_name(word: str) -> str:
    """Drops the kind from a name as kubectl takes or prints it, such as `tj/NAME`."""
    return re.sub(r"(?i)^(tj|trainingjobs?)((\.v1)?\.rankwise\.dev)?/", "", word)


def _complete_job_name(ctx: typer.Context, incomplete: str) -> list[str]:
    """Lists the jobs whose names start with what was typed, or none if the cluster is unusable."""
    values = (
        ctx.params.get(option) or ctx.find_root().params.get(option)
        for option in ("namespace", "context", "kubeconfig")
    )
    with contextlib.suppress(ClusterError, InputError):
        names = [job.metadata.name for job in connect(*values).jobs()]
        return [name for name in names if name.startswith(incomplete)]
    return []


Namespace = Annotated[
    str | None, text_option("NAME", "Default: the context's namespace.", "--namespace", "-n")
]
Context = Annotated[str | None, text_option("NAME", "Default: the kubeconfig's current context.")]
Kubeconfig = Annotated[str | None, text_option("FILE", "Default: KUBECONFIG, or ~/.kube/config.")]
Output = Annotated[
    Format | None, typer.Option("--output", "-o", help="Print JSON or YAML instead of text.")
]
File = Annotated[str, text_option("FILE", "A manifest, or - for stdin.", "--filename", "-f")]
Job = Annotated[
    str, typer.Argument(metavar="JOB", parser=_job_name, autocompletion=_complete_job_name)
]
Jobs = Annotated[
    list[str], typer.Argument(metavar="JOB...", parser=_job_name, autocompletion=_complete_job_name)
]
OptionalJobs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[JOB...]", parser=_job_name, autocompletion=_complete_job_name),
]
Selector = Annotated[
    list[str] | None,
    text_option("SELECTOR", "Only the jobs with these labels, as in sweep=lr.", "--selector", "-l"),
]
# It completes, since --replace takes the name of a job that exists.
Name = Annotated[
    str | None,
    typer.Option(
        "--name",
        metavar="NAME",
        help="The job's name. Default: the script's, with a suffix.",
        autocompletion=_complete_job_name,
    ),
]

# For `run` and `scale`.
MinNodes = Annotated[
    int | None, number_option(1, "The fewest nodes to train on while pods are missing.")
]
SpareNodes = Annotated[
    int | None, number_option(0, "Extra pods that wait to take a lost node's place.")
]

# These describe a job's pods, for `run` and for the test job of `doctor`.
Procs = Annotated[int | None, number_option(1, "Ranks on each node. Default: one per GPU.")]
Cpu = Annotated[str | None, text_option("CORES", "CPU cores for each node, such as 16.")]
Memory = Annotated[str | None, text_option("SIZE", "Memory for each node, such as 64Gi.")]
Env = Annotated[
    list[str] | None,
    text_option(
        "NAME[=VALUE]",
        "Set an environment variable. Without a value, copy it from your environment.",
        "--env",
        "-e",
    ),
]
Secret = Annotated[
    list[str] | None,
    text_option(
        "SECRET", "Set a variable for each key of a Secret, or for one with NAME=SECRET/KEY."
    ),
]
Volume = Annotated[
    list[str] | None,
    text_option(
        "SOURCE:PATH[:ro]",
        "Mount a PersistentVolumeClaim, an NFS SERVER:/EXPORT, or each machine's own /FOLDER.",
    ),
]
ExcludeMachine = Annotated[
    list[str] | None, text_option("NAME", "Keep the pods off this machine (a Kubernetes Node).")
]
Restricted = Annotated[
    bool,
    typer.Option(
        "--restricted", help="Run without root, as the `restricted` Pod Security level demands."
    ),
]
Queue = Annotated[
    str | None, text_option("NAME", "The queue to wait in: Kueue's, unless --gang is given.")
]
Gang = Annotated[
    str | None, text_option("NAME", "The gang scheduler: Kueue, Volcano or Coscheduling.")
]
Profile = Annotated[
    str | None, text_option("NAME", "A set of pod settings that the cluster's admin has defined.")
]
Prepare = Annotated[
    str | None, text_option("SCRIPT", "Shell commands to run once in each pod, before the ranks.")
]
