"""Shell completion."""

import contextlib
import os
import shlex
import sys

import typer


def job_names(ctx: typer.Context, incomplete: str) -> list[str]:
    from rankwise_cli.client import Client, ClusterError, InputError

    given = (
        ctx.params.get(it) or ctx.find_root().params.get(it)
        for it in ("namespace", "context", "kubeconfig")
    )
    with contextlib.suppress(ClusterError, InputError):
        names = [job.metadata.name for job in Client(*given).jobs()]
        return [name for name in names if name.startswith(incomplete)]
    return []


def for_kubectl() -> None:
    """`kubectl_complete-rankwise`, which kubectl runs with the words typed so far."""
    from rankwise_cli.main import app

    os.environ["_RANKWISE_COMPLETE"] = "complete_bash"
    os.environ["COMP_WORDS"] = shlex.join(["rankwise", *sys.argv[1:]])
    os.environ["COMP_CWORD"] = str(len(sys.argv) - 1)
    with contextlib.suppress(SystemExit):
        app([], prog_name="rankwise")
    print(":0")  # the shell may offer files if there is nothing else
