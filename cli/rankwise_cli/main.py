"""The commands. Each imports what it needs when it runs, so that `--help` stays quick."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rankwise import __version__
from rankwise_cli.messages import InputError, say

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

File = Annotated[
    str, typer.Option("--filename", "-f", metavar="FILE", help="A manifest, or - for stdin.")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def rankwise(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Multi-node PyTorch training on Kubernetes, or on this machine."""


@app.command()
def run(
    file: File,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine.")] = False,
    result: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the final job here, as JSON.")
    ] = None,
) -> None:
    """Run a job. Exits 0 if it succeeds, 1 if it fails, and 2 for bad input."""
    from rankwise_cli.local.run import run_locally
    from rankwise_cli.manifests import read_job

    with _refusing_bad_input():
        if not local:
            raise InputError(f"add --local, or for a cluster use: kubectl apply -f {file}")
        raise typer.Exit(run_locally(read_job(file), file, result))


@app.command()
def render(
    file: File,
    values: Annotated[
        str | None, typer.Option(metavar="FILE", help="The chart's values, which shape the pods.")
    ] = None,
) -> None:
    """Print the objects that the operator would create, as YAML."""
    from rankwise_cli.render import render_jobs

    with _refusing_bad_input():
        print(render_jobs(file, values), end="")


@app.command()
def doctor(
    ranks: Annotated[
        int | None, typer.Option(min=1, help="How many ranks would run here; default: one per GPU.")
    ] = None,
    gpus: Annotated[int, typer.Option(min=0, help="How many GPUs there should be.")] = 0,
) -> None:
    """Check this machine as a job's preflight would. Exits 1 if a job could not start."""
    from rankwise_cli.doctor import examine

    raise typer.Exit(0 if examine(ranks, gpus) else 1)


@contextlib.contextmanager
def _refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        for problem in error.args:
            say(problem)
        raise typer.Exit(2) from None
