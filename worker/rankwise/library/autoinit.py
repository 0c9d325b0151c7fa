"""`autoInit`: sets a rank up as soon as its script has imported the framework.

Waiting for the import keeps whatever the script puts in `os.environ` before it, and leaves alone
a shell wrapper's other Python programs, unless they import the framework too.
"""

import os
import sys
from collections.abc import Callable
from types import ModuleType

from rankwise.library.pytorch import init
from rankwise.library.xla import init_jax
from rankwise.startup import AUTO_INIT

_FRAMEWORKS: dict[str, tuple[str, Callable[[], object]]] = {
    "Torch": ("torch", init),
    "Jax": ("jax", init_jax),
}


def install(after_import: Callable[[str, Callable[[ModuleType], object]], None]) -> None:
    """Arranges for `init` or `init_jax` to run right after the framework's import."""
    # A PerNode launcher has no rank, and a rank's helpers have only inherited theirs.
    if "RANK" in os.environ and "--multiprocessing-fork" not in sys.orig_argv:
        (framework, set_up), pid = _FRAMEWORKS[os.environ[AUTO_INIT]], os.getpid()
        # Without the variable, the processes that this rank starts do not join as this rank.
        after_import(
            framework, lambda _: os.getpid() == pid and os.environ.pop(AUTO_INIT, "") and set_up()
        )
