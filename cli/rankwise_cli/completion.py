"""The entry point that completes `kubectl rankwise ...` in a shell."""

import contextlib
import os
import shlex
import sys

from rankwise_cli.main import app


def for_kubectl() -> None:
    """Prints the completions of the words typed so far, which kubectl passes as arguments.

    kubectl looks for it under the name `kubectl_complete-rankwise`.
    """
    os.environ["_RANKWISE_COMPLETE"] = "complete_bash"
    os.environ["COMP_WORDS"] = shlex.join(["rankwise", *sys.argv[1:]])
    os.environ["COMP_CWORD"] = str(len(sys.argv) - 1)
    with contextlib.suppress(SystemExit):
        app([], prog_name="rankwise")
    print(":0")  # kubectl's default directive: the shell may offer files if nothing else matches
