"""The options that several commands share."""

import enum
from typing import Annotated

import typer

from rankwise_cli.completion import job_names


class Format(enum.StrEnum):
    JSON = "json"
    YAML = "yaml"


Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", metavar="NAME", help="Default: the context's namespace."),
]
Context = Annotated[
    str | None, typer.Option(metavar="NAME", help="Default: the kubeconfig's current context.")
]
Kubeconfig = Annotated[
    str | None, typer.Option(metavar="FILE", help="Default: KUBECONFIG, or ~/.kube/config.")
]
Output = Annotated[Format | None, typer.Option("--output", "-o", help="Print data, not text.")]
File = Annotated[
    str, typer.Option("--filename", "-f", metavar="FILE", help="A manifest, or - for stdin.")
]
Job = Annotated[str, typer.Argument(metavar="JOB", autocompletion=job_names)]
Jobs = Annotated[list[str], typer.Argument(metavar="JOB...", autocompletion=job_names)]


def text(metavar: str, help: str, *names: str) -> object:
    return typer.Option(*names, metavar=metavar, help=help)


def number(least: int, help: str) -> object:
    return typer.Option(min=least, metavar="N", help=help)


# What shapes a job's pods, for `run` and for the test job of `doctor`.
Procs = Annotated[int | None, number(1, "Ranks on each node. Default: one per GPU.")]
Cpu = Annotated[str | None, text("CORES", "For each node, such as 16.")]
Memory = Annotated[str | None, text("SIZE", "For each node, such as 64Gi.")]
Env = Annotated[
    list[str] | None, text("NAME[=VALUE]", "A variable; without a value, yours.", "--env", "-e")
]
Secret = Annotated[
    list[str] | None, text("SECRET", "Its keys become variables. NAME=SECRET/KEY takes just one.")
]
Volume = Annotated[list[str] | None, text("CLAIM:PATH[:ro]", "Mounts a PersistentVolumeClaim.")]
Queue = Annotated[str | None, text("NAME", "Kueue's, unless --gang says otherwise.")]
Gang = Annotated[str | None, text("NAME", "Kueue, Volcano or Coscheduling.")]
Profile = Annotated[str | None, text("NAME", "One that the admin has defined.")]
Prepare = Annotated[str | None, text("SCRIPT", "Shell, run once in each pod.")]
