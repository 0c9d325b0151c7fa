"""Checks, as a warm script reaches each import, that the standby saw what it would see now.

The script may have been edited, or may do something else in this attempt. If so the rank starts
over, cold, which it can do by itself until it has met its peers.
"""

import builtins
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from rankwise.library import imports
from rankwise.protocol.standby import Import, StandbyReport
from rankwise.warm import origins, surroundings
from rankwise.warm.tripwires import EVERY_NAME
from rankwise.warm.wire import Wire


@dataclass(frozen=True)
class Loaded:
    entry: Import
    reads: frozenset[str]  # the variables that it looked up
    modules: frozenset[str]  # all that it brought in

    def may_read(self, variable: str) -> bool:
        if not self.reads.isdisjoint({variable, EVERY_NAME}):
            return True
        is_standard = self.entry.name.partition(".")[0] in sys.stdlib_module_names
        return not is_standard and surroundings.is_named_by_native_code(variable)


class Gate:
    def __init__(self, loaded: Sequence[Loaded], wire: Wire, env: dict[str, str]) -> None:
        self.imports = [it.entry for it in loaded]
        self._unchecked = {it.entry.name: it for it in loaded}
        self._wire, self._env, self._pid = wire, env, os.getpid()
        self._acts: dict[str, Callable[[ModuleType], object]] = {}
        self._hooks: list[tuple[ModuleType, str, Any, Any]] = []
        self._original: dict[str, str] = {}

    def after_import(self, name: str, act: Callable[[ModuleType], object]) -> None:
        """Also for a module that is loaded already, and that the script has yet to ask for."""
        if name in sys.modules:
            self._acts[name] = act
        else:
            imports.after_import(name, act)

    def open(self) -> None:
        self._original = dict(os.environ)
        self._hook(builtins, "__import__", _named_by_statement)
        self._hook(importlib, "import_module", _named_by_call)

    def before_meeting(self) -> None:
        """The last chance to start over. What is left was imported later, if at all."""
        for loaded in list(self._unchecked.values()):
            if loaded.entry.is_late and self._can_start_over():
                self._compare(loaded, {it: self._original.get(it) for it in loaded.reads})
        self._close()

    def _hook(self, module: ModuleType, name: str, named: Callable[..., list[str]]) -> None:
        real = getattr(module, name)

        @functools.wraps(real)
        def checked(*args: Any, **options: Any) -> Any:
            try:
                if self._hooks and args and isinstance(args[0], str):
                    self._pass(named(*args, **options))
                return real(*args, **options)
            except BaseException as error:  # this frame is no part of the script's traceback
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        self._hooks.append((module, name, real, checked))
        setattr(module, name, checked)

    def _pass(self, names: Iterable[str]) -> None:
        for name in names:
            brought = {name.partition(".")[0]}
            for reached in [it for it in list(self._unchecked) if f"{name}.".startswith(f"{it}.")]:
                if loaded := self._unchecked.pop(reached, None):
                    brought.update(self._acts.keys() & loaded.modules)
                    if not loaded.entry.is_late and self._can_start_over():
                        self._check(loaded)
            for module in brought & self._acts.keys():
                self._acts.pop(module)(sys.modules[module])
        if not self._acts and (not self._unchecked or surroundings.is_under_way()):
            self._close()

    def _check(self, loaded: Loaded) -> None:
        entry = loaded.entry
        expected: dict[str, str | None] = {**self._original, **entry.changes}
        changed = surroundings.differences(expected, os.environ)
        self._compare(loaded, {it: expected.get(it) for it in changed if loaded.may_read(it)})
        spec = origins.find(entry.name) if "." not in entry.name else None
        if spec and origins.file_of(spec) != entry.file:
            self._start_over(entry, f"{entry.name} is now {origins.file_of(spec)}")
        if os.getcwd() != entry.folder:
            self._start_over(entry, f"the script imports {entry.name} in another working folder")

    def _compare(self, loaded: Loaded, expected: dict[str, str | None]) -> None:
        for name, value in expected.items():
            if os.environ.get(name) != value:
                reason = f"the script imports {loaded.entry.name} with another value of {name}"
                self._start_over(loaded.entry, reason)

    def _can_start_over(self) -> bool:
        return os.getpid() == self._pid and not surroundings.is_under_way()

    def _start_over(self, entry: Import, reason: str) -> None:
        self._wire.send(StandbyReport(reason, entry.name))
        self._wire.start_cold(self._env)

    def _close(self) -> None:
        hooks, self._hooks, self._unchecked = self._hooks, [], {}
        for module, name, real, checked in hooks:
            if getattr(module, name) is checked:
                setattr(module, name, real)
        if hooks:
            self._wire.close()


def _named_by_statement(
    name: str, globals: Any = None, locals: object = None, fromlist: Any = (), level: int = 0
) -> list[str]:
    found = _named_by_call("." * level + name, (globals or {}).get("__package__") if level else "")
    return [*found, *(f"{module}.{it}" for module in found for it in fromlist or ())]


def _named_by_call(name: str, package: str | None = None) -> list[str]:
    try:
        return [importlib.util.resolve_name(name, package)]
    except ImportError:
        return []  # the import itself will say so
