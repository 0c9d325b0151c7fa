"""Stops an import in a standby before it does what only a rank may do."""

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rankwise.startup import PER_ATTEMPT
from rankwise.warm import origins


class _Blank(str):
    """A variable that has no value yet, for code that goes through the whole environment."""


class Tripwires:
    """`trip` is told what the import is about to do. It returns only if that may go ahead."""

    def __init__(self, trip: Callable[[str], None], rest: Callable[[], None]) -> None:
        self.reads: set[str] = set()  # variables, during the latest import
        self._trip, self._rest = trip, rest
        self._blanks: list[weakref.ref[_Blank]] = []
        self._path: list[str] = []
        self._undo = contextlib.ExitStack()
        self._guards_cuda = False

    @contextlib.contextmanager
    def around_import(self) -> Iterator[None]:
        self.reads, self._path, self._guards_cuda = set(), sys.path[:], False
        sys.meta_path.insert(0, self)
        with self._undo:
            self._watch_environment()
            self._guard_cuda()
            yield
        sys.meta_path.remove(self)
        if any(it() is not None for it in self._blanks):
            gc.collect()
        if any(it() is not None for it in self._blanks):
            self._trip("keeps a copy of the environment")

    def disarm(self) -> None:
        self._undo.close()
        self._guards_cuda, self._path = True, []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> None:
        self._rest()
        self._guard_cuda()
        if path is None and self._path and (spec := origins.find(name)):
            file = origins.file_of(spec)
            # A library may put generated code on the path.
            added = tuple(os.path.join(it, "") for it in sys.path if it not in self._path)
            if file and not origins.is_installed(file) and not file.startswith(added):
                self._trip(f"imports {name}, which is not installed")

    def _watch_environment(self) -> None:
        kind = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__

        def getitem(environ: Any, name: Any) -> Any:
            if isinstance(name, _Blank):
                self._blanks.append(weakref.ref(blank := _Blank()))
                return blank
            if (text := os.fsdecode(name)) in PER_ATTEMPT:
                self._trip(f"reads {text}, which changes with each attempt")
            self.reads.add(text)
            return get(environ, name)

        def names(environ: Any) -> Iterator[Any]:
            present = list(iterate(environ))
            missing = PER_ATTEMPT.difference(present) if environ is os.environ else ()
            return iter([*present, *map(_Blank, missing)])

        self._replace(kind, "__getitem__", getitem)
        self._replace(kind, "__iter__", names)

    def _guard_cuda(self) -> None:
        native = sys.modules.get("torch._C")
        if not self._guards_cuda and (start := getattr(native, "_cuda_init", None)):

            def start_cuda() -> None:
                self._trip("starts CUDA")
                start()

            self._guards_cuda = True
            self._replace(native, "_cuda_init", start_cuda)

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
