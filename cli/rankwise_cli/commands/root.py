"""`rankwise` itself: the flags before the command, and the set-up that every command shares."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from rankwise import __version__
from rankwise_cli.commands.options import Context, Kubeconfig, Namespace
from rankwise_cli.errors import ClusterError, InputError
from rankwise_cli.output import say


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


def rankwise(
    ctx: typer.Context,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Multi-node PyTorch training on Kubernetes, or on this machine."""
    # As with kubectl, these flags may come before the command. They become its defaults.
    given = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    defaults = {name: value for name, value in given.items() if value}
    ctx.default_map = {str(ctx.invoked_subcommand): defaults}
    # The Kubernetes client reports the errors of a kubeconfig's login plugin through `logging`.
    logging.basicConfig(level=logging.ERROR, format="rankwise: %(message)s")
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")
    ctx.with_resource(_report_errors())


@contextlib.contextmanager
def _report_errors() -> Iterator[None]:
    """Turns an expected error of the command into one line for each problem, and exit code 2."""
    try:
        yield
    except (InputError, ClusterError) as error:
        for problem in (*error.args, *getattr(error, "__notes__", ())):
            say(problem)
        raise typer.Exit(2) from None
    except KeyboardInterrupt as error:
        say("; ".join(["interrupted", *getattr(error, "__notes__", ())]))
        raise typer.Exit(130) from None
