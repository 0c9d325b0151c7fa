"""Notes which libraries a script imports, in order, and in what surroundings."""

import contextlib
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace

from rankwise.machine.memory import private_memory
from rankwise.protocol import codec
from rankwise.protocol.standby import Import, ImportRecord
from rankwise.warm import native, origins, surroundings

_RECIPE_BYTES = 400 * 1024  # so that it fits in a probe's sample
_TIME_BYTES = 24


class Recording:
    """A finder that finds nothing. It adds no frame to a traceback, and cannot fail an import."""

    def __init__(self, loaded: Sequence[Import] = ()) -> None:
        self._imports, self._size = list(loaded), private_memory(os.getpid())
        self._room = _RECIPE_BYTES - len(codec.dumps(loaded))
        self._folder = os.getcwd()
        self._changes: dict[str, str | None] = {}
        self._used: set[str] = set()
        self._sources: dict[str, int] = {}
        self._open_files: set[str] = set()
        self._mapped: set[str] | None = None  # shared libraries, before an import that follows CUDA
        self._is_inside = self._is_late = self._is_over = False
        self._ends: str | None = None
        sys.meta_path.insert(0, self)
        self._look()

    def finish(self) -> ImportRecord:
        self._is_over = True
        self._note_source(surroundings.file_of(sys.modules.get("__main__")))
        program = "".join(sys.argv[:1])
        return ImportRecord(
            tuple(self._imports), self._size, program, self._ends, dict(self._sources)
        )

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> None:
        is_main = threading.get_ident() == threading.main_thread().ident
        if is_main and not (self._is_inside or self._is_over or name.startswith("rankwise")):
            self._is_inside, is_noted = True, False
            with contextlib.suppress(Exception):
                is_noted = self._begin(name, path)
            self._is_inside &= is_noted

    def _begin(self, name: str, path: Sequence[str] | None) -> bool:
        spec = origins.find(name, path)
        if not spec or not origins.is_library(file := origins.file_of(spec)):
            self._note_source(spec.origin if spec else None)
            return False
        self._is_late = is_late = self._is_late or surroundings.is_under_way()
        altered = surroundings.changed(self._settings, surroundings.import_settings())
        if surroundings.has_planted_modules(self._modules):
            altered.append("sys.modules")
        if is_late and os.getcwd() != self._folder:
            altered.append("the working folder")
        if altered:
            self._stop(f"the script changes {altered[0]} before it imports {name}")
            return False
        self._changes |= surroundings.differences(self._env, os.environ)
        generators = surroundings.generators(by_seed=True)
        self._used.update(surroundings.changed(self._generators, generators))
        entry = Import(
            name,
            file,
            tuple(map(str, sys.path)),
            os.getcwd(),
            dict(self._changes),
            tuple(sorted(self._used)),
            is_late=is_late,
        )
        self._open_files = surroundings.files_being_written()
        self._mapped = native.mapped_libraries() if surroundings.has_gpu_context() else None
        # A module's lock lives exactly as long as its import. Nothing public tells of the end.
        lock = importlib._bootstrap._get_module_lock(name)  # type: ignore[attr-defined]
        weakref.finalize(lock, self._end, entry, private_memory(os.getpid())).atexit = False
        return True

    def _end(self, entry: Import, size_before: int) -> None:
        with contextlib.suppress(Exception):
            if entry.name in sys.modules and not self._is_over:
                self._keep(entry, private_memory(os.getpid()) - size_before)
            self._look()
        self._is_inside = False

    def _keep(self, entry: Import, size: int) -> None:
        if self._mapped is not None:
            entry = replace(entry, native=tuple(sorted(native.mapped_libraries() - self._mapped)))
        self._room -= len(codec.dumps(entry))
        # autoInit sets a rank up inside the import of its framework, which does neither itself.
        is_framework = entry.name in ("torch", "jax")
        if self._room < 0:
            self._stop("the script has too many imports")
        elif not (entry.is_late or is_framework) and surroundings.is_under_way():
            self._stop(f"importing {entry.name} joins the other ranks")
        elif not is_framework and (files := surroundings.files_being_written() - self._open_files):
            self._stop(f"importing {entry.name} opens {min(files)} for writing")
        else:
            had_gpu = not is_framework and surroundings.has_gpu_context()
            self._imports.append(replace(entry, had_gpu=had_gpu))
            self._size += max(size, 0)

    def _note_source(self, file: str | None) -> None:
        if file and self._room > 0:
            self._room -= len(codec.dumps(file)) + _TIME_BYTES
            with contextlib.suppress(OSError):
                self._sources[file] = os.stat(file).st_mtime_ns

    def _stop(self, reason: str) -> None:
        self._is_over, self._ends = True, reason

    def _look(self) -> None:
        """Whatever differs from this at the next import is the script's doing."""
        self._env, self._generators = dict(os.environ), surroundings.generators(by_seed=True)
        self._settings, self._modules = surroundings.import_settings(), sys.modules.copy()
