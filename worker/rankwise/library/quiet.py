"""Silences `print` on the ranks that would only repeat rank 0."""

import builtins
import functools
import sys
from typing import Any

_print = builtins.print


def silence_print(silent: bool) -> None:
    """Files and stderr are still written. `print(..., force=True)` works on every rank."""

    @functools.wraps(_print)
    def quiet_print(*args: Any, force: bool = False, **options: Any) -> None:
        if force or not silent or options.get("file") not in (None, sys.stdout):
            _print(*args, **options)

    builtins.print = quiet_print
