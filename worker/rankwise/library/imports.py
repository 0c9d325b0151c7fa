"""Runs a callback as soon as a script has imported a module, without importing it first."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    sys.meta_path.insert(0, _AfterImport(name, callback))


class _AfterImport:
    """A finder for one module, which lets the other finders load it and then runs the callback.

    `_searching` keeps it from finding itself while it asks them.
    """

    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may be shared
                self._callback(module)

        spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
