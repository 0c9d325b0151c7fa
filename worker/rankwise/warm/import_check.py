"""Checks that each import which a standby made early would have gone the same way in the script.

The script may have been edited, or may do something else in this attempt. If so, the rank executes
its command again, cold. It can do that by itself until it has joined its peers.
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

from rankwise.library import imports, origins
from rankwise.protocol.standby import RecordedImport, StandbyReport
from rankwise.warm import process_state
from rankwise.warm.connection import AgentConnection
from rankwise.warm.guards import EVERY_NAME


@dataclass(frozen=True)
class PreloadedImport:
    """An import that the standby has made, and what it depended on."""

    entry: RecordedImport
    reads: frozenset[str]  # the variables that it looked up
    modules: frozenset[str]  # all that it brought in
    # For an import after the rendezvous: the script's own variables that it may have read unseen.
    assumed: frozenset[str] = frozenset()

    def may_read(self, variable: str) -> bool:
        """Whether the import may have read this variable, in Python or in native code."""
        if not self.reads.isdisjoint({variable, EVERY_NAME}):
            return True
        is_standard = origins.is_standard(self.entry.name)
        return not is_standard and process_state.is_named_by_native_code(variable)


class ImportCheck:
    """Hooks the imports of a released standby's script, and compares each with the early one.

    `Standby.wait` creates it, and `entry` installs it just before the script runs. The hooks remove
    themselves once nothing is left to check, or when the rank joins its peers.
    """

    def __init__(
        self,
        loaded: Sequence[PreloadedImport],
        connection: AgentConnection,
        env: dict[str, str],
        has_moved: bool,
        is_edited: bool,
    ) -> None:
        """The flags say that the imports were recorded at another position, or with other code."""
        self._has_moved, self._is_edited = has_moved, is_edited
        self.imports = [preloaded.entry for preloaded in loaded]
        self._unchecked = {preloaded.entry.name: preloaded for preloaded in loaded}
        self._connection, self._env, self._pid = connection, env, os.getpid()
        self._callbacks: dict[str, Callable[[ModuleType], object]] = {}
        self._hooks: list[tuple[ModuleType, str, Any, Any]] = []
        self._original_env: dict[str, str] = {}

    def after_import(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        """Calls `callback` when the script imports a module, even one that is preloaded."""
        if name in sys.modules:
            self._callbacks[name] = callback
        else:
            imports.after_import(name, callback)

    def install(self) -> None:
        """Hooks `import` statements and `importlib.import_module`."""
        self._original_env = dict(os.environ)
        self._hook(builtins, "__import__", _named_by_statement)
        self._hook(importlib, "import_module", _named_by_call)

    def before_rendezvous(self) -> None:
        """Checks the imports that come after the rendezvous, at the last chance to start over."""
        for loaded in list(self._unchecked.values()):
            if loaded.entry.is_after_join and self._can_start_over():
                self._compare(loaded, {name: self._original_env.get(name) for name in loaded.reads})
                # The script may derive a variable from its position, or from an edited constant.
                if self._has_moved or self._is_edited:
                    recorded = loaded.entry.env_changes
                    self._compare(loaded, {name: recorded[name] for name in loaded.assumed})
        self._uninstall()

    def _hook(self, module: ModuleType, name: str, named: Callable[..., list[str]]) -> None:
        """Wraps an import function. `named` gives the modules that a call's arguments name."""
        real = getattr(module, name)

        @functools.wraps(real)
        def checked(*args: Any, **options: Any) -> Any:
            try:
                if self._hooks and args and isinstance(args[0], str):
                    self._on_import(named(*args, **options))
                return real(*args, **options)
            except BaseException as error:  # this frame is no part of the script's traceback
                BaseException.with_traceback(
                    error, error.__traceback__ and error.__traceback__.tb_next
                )
                raise

        self._hooks.append((module, name, real, checked))
        setattr(module, name, checked)

    def _on_import(self, names: Iterable[str]) -> None:
        """Checks the preloaded imports that these modules cover, and runs their callbacks."""
        for name in names:
            brought = {name.partition(".")[0]}
            covered = [key for key in list(self._unchecked) if f"{name}.".startswith(f"{key}.")]
            for reached in covered:
                if loaded := self._unchecked.pop(reached, None):
                    brought.update(self._callbacks.keys() & loaded.modules)
                    if not loaded.entry.is_after_join and self._can_start_over():
                        self._check(loaded)
            for module in brought & self._callbacks.keys():
                self._callbacks.pop(module)(sys.modules[module])
        if not self._callbacks and (not self._unchecked or process_state.has_joined_or_stepped()):
            self._uninstall()

    def _check(self, loaded: PreloadedImport) -> None:
        """Starts over if the variables, the module's file or the working folder differ."""
        entry = loaded.entry
        expected: dict[str, str | None] = {**self._original_env, **entry.env_changes}
        changed = process_state.differences(expected, os.environ)
        self._compare(
            loaded,
            {variable: expected.get(variable) for variable in changed if loaded.may_read(variable)},
        )
        spec = origins.find(entry.name) if "." not in entry.name else None
        if spec and origins.file_of(spec) != entry.file:
            self._start_over(entry, f"{entry.name} is now {origins.file_of(spec)}")
        if os.getcwd() != entry.folder:
            self._start_over(entry, f"the script imports {entry.name} in another working folder")

    def _compare(self, loaded: PreloadedImport, expected: dict[str, str | None]) -> None:
        for name, value in expected.items():
            if os.environ.get(name) != value:
                reason = f"the script imports {loaded.entry.name} with another value of {name}"
                self._start_over(loaded.entry, reason)

    def _can_start_over(self) -> bool:
        return os.getpid() == self._pid and not process_state.has_joined_or_stepped()

    def _start_over(self, entry: RecordedImport, reason: str) -> None:
        # If an edit explains the difference, the import may well be safe from now on.
        unsafe_module = None if self._is_edited else entry.name
        report = StandbyReport(reason, unsafe_module, is_record_outdated=self._is_edited)
        self._connection.send(report)
        self._connection.start_cold(self._env)

    def _uninstall(self) -> None:
        """Removes the hooks, except where the script has wrapped them in its own."""
        hooks, self._hooks, self._unchecked = self._hooks, [], {}
        for module, name, real, checked in hooks:
            if getattr(module, name) is checked:
                setattr(module, name, real)
        if hooks:
            self._connection.close()


def _named_by_statement(
    name: str, globals: Any = None, locals: object = None, fromlist: Any = (), level: int = 0
) -> list[str]:
    """The modules that a call to `__import__` may load."""
    found = _named_by_call("." * level + name, (globals or {}).get("__package__") if level else "")
    return [*found, *(f"{module}.{member}" for module in found for member in fromlist or ())]


def _named_by_call(name: str, package: str | None = None) -> list[str]:
    """The module that a call to `import_module` loads."""
    try:
        return [importlib.util.resolve_name(name, package)]
    except ImportError:
        return []  # the import itself will say so
