"""Finds out whether an import depends on the rank's position: its node, and the job's size.

A standby has the values that its rank will probably have. They can be replaced at its release as
long as no import has used them. `guards` sees the plain look-ups, and this module the other ways.
"""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rankwise.startup import POSITION
from rankwise.warm.native_reads import UNUSED, NativeReads


class ListedName(str):
    """The name of a position variable, as code gets it by iterating over the environment."""


class _ListedValue(str):
    """The value that goes with a `ListedName`. It reports any use of itself.

    Many libraries go through the whole environment, but use only the variables with their prefix.
    """

    on_use: Callable[[], None]


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def report_and_call(value: _ListedValue, *args: Any, **options: Any) -> Any:
        value.on_use()
        return method(str.__str__(value), *args, **options)

    return report_and_call


_CONVERSIONS = {"__int__": int, "__float__": float, "__radd__": lambda text, other: other + text}
for _name, _method in {**vars(str), **_CONVERSIONS}.items():
    if callable(_method) and _name not in ("__new__", "__getattribute__", "maketrans"):
        setattr(_ListedValue, _name, _reporting(_method))


class IndirectReads:
    """Collects the variables that one import uses through native code or a listed value."""

    def __init__(self, also_watched: Iterable[str] = ()) -> None:
        """Native code is watched from now until `stop`, also for `also_watched`."""
        self._used: set[str] = set()
        self._native: NativeReads | None = NativeReads(POSITION.union(also_watched))
        self._values: list[tuple[str, weakref.ref[_ListedValue]]] = []
        self._is_in_torch = self._is_paused = False

    def listed_value(self, name: str, text: str) -> str:
        value = _ListedValue(text)
        value.on_use = functools.partial(self._note, [name := str(name)])
        self._values.append((name, weakref.ref(value)))
        return value

    def before_module(self, name: str) -> None:
        """Notes where the import of PyTorch begins and ends."""
        spec = getattr(sys.modules.get("torch"), "__spec__", None)
        is_in_torch = name == "torch" or getattr(spec, "_initializing", False)
        if is_in_torch != self._is_in_torch:
            self._note_native_reads()
            self._is_in_torch = is_in_torch

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For starting a program, such as `ldconfig` or `git`, which copies every variable."""
        self._note_native_reads()
        self._is_paused = True
        try:
            yield
        finally:
            self._note_native_reads()
            self._is_paused = False

    def stop(self) -> None:
        self._note_native_reads()
        if native := self._native:
            self._native = None
            native.close()

    def result(self) -> set[str]:
        """Once the import has ended: the variables that it has used, or has kept for later."""
        if any(reference() is not None for _, reference in self._values):
            gc.collect()
        return self._used | {name for name, reference in self._values if reference() is not None}

    def _note_native_reads(self) -> None:
        names = self._native.take() if self._native else set()
        # Some builds of PyTorch have an OpenMP library that copies the whole environment, in order
        # to pick out its own settings.
        if not (self._is_in_torch and UNUSED in names):
            self._note(names - {UNUSED})

    def _note(self, names: Iterable[str]) -> None:
        if not self._is_paused:
            self._used.update(names)
