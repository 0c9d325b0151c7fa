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
