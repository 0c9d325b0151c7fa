"""`autoInit`: sets a rank up as soon as its script has imported the framework.

Waiting for the import keeps whatever the script puts in `os.environ` before it, and leaves alone
a shell wrapper's other Python programs, unless they import the framework too.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from rankwise.library.pytorch import init
from rankwise.library.xla import init_jax
from rankwise.startup import AUTO_INIT

_FRAMEWORKS: dict[str, tuple[str, Callable[[], object]]] = {
    "Torch": ("torch", init),
    "Jax": ("jax", init_jax),
}


def arm() -> None:
    # A PerNode launcher has no rank, and a rank's helpers have only inherited theirs.
    if "RANK" in os.environ and "--multiprocessing-fork" not in sys.orig_argv:
        sys.meta_path.insert(0, _AfterImport(*_FRAMEWORKS[os.environ[AUTO_INIT]]))


class _AfterImport:
    def __init__(self, module: str, set_up: Callable[[], object]) -> None:
        self._module, self._set_up = module, set_up
        self._pid = os.getpid()
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._module or self._searching or os.getpid() != self._pid:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_set_up(module: ModuleType) -> None:
            execute(module)
            # Without the variable, the processes that this rank starts do not join as this rank.
            if module.__name__ == name and os.environ.pop(AUTO_INIT, ""):
                self._set_up()

        spec.loader.exec_module = execute_then_set_up  # type: ignore[method-assign]
        return spec
