"""Records which libraries a script imports, in order, and the process state at each import."""

import contextlib
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace

from rankwise.library import origins
from rankwise.machine.memory import private_memory
from rankwise.protocol import codec
from rankwise.protocol.standby import ImportRecord, RecordedImport
from rankwise.startup import DATA_VERSION, position_in
from rankwise.warm import callers, native, process_state

_RECORD_BYTES = 450 * 1024  # so that the record fits in a probe's sample
_TIME_BYTES = 24


class ImportRecorder:
    """Builds a running rank's import record, as a finder on `sys.meta_path` that finds nothing.

    That way it adds no frame to a traceback, and cannot fail an import. It records only the main
    thread's outermost imports, and stops for good at the first one that a standby could not repeat
    faithfully. The probe calls `finish` when the agent asks for the record.
    """

    def __init__(self, loaded: Sequence[RecordedImport] = ()) -> None:
        """`loaded` has the imports that this process has already made as a standby."""
        self._imports, self._memory_bytes = list(loaded), private_memory(os.getpid())
        self._bytes_left = _RECORD_BYTES - len(codec.dumps(loaded))
        self._folder, self._position = os.getcwd(), position_in(os.environ)
        self._env_changes: dict[str, str | None] = {}
        self._used_generators: set[str] = set()
        self._source_mtimes: dict[str, int] = {}
        self._open_files: set[str] = set()
        # The shared libraries before the current import, if CUDA had started by then.
        self._mapped: set[str] | None = None
        self._is_in_import = self._is_after_join = self._is_over = False
        self._stop_reason: str | None = None
        if os.path.isfile(script := "".join(sys.argv[:1])):
            self._note_source(script)
        sys.meta_path.insert(0, self)
        self._save_state()

    def finish(self) -> ImportRecord:
        """Stops recording, and returns the record."""
        self._is_over = True
        self._note_source(process_state.file_of(sys.modules.get("__main__")))
        program = "".join(sys.argv[:1])
        return ImportRecord(
            tuple(self._imports),
            self._memory_bytes,
            program,
            self._stop_reason,
            dict(self._source_mtimes),
            self._position,
            os.environ.get(DATA_VERSION),
        )

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> None:
        is_main = threading.get_ident() == threading.main_thread().ident
        if is_main and not (self._is_in_import or self._is_over or name.startswith("rankwise")):
            self._is_in_import, is_recorded = True, False
            with contextlib.suppress(Exception):
                is_recorded = self._begin(name, path)
            self._is_in_import &= is_recorded

    def _begin(self, name: str, path: Sequence[str] | None) -> bool:
        """Notes the state at the start of an import. Returns whether it is being recorded."""
        spec = origins.find(name, path)
        if not spec or not origins.is_library(file := origins.file_of(spec)):
            self._note_source(spec.origin if spec else None)
            return False
        self._is_after_join = is_after_join = (
            self._is_after_join or process_state.has_joined_or_stepped()
        )
        altered = process_state.changed(self._settings, process_state.import_settings())
        if process_state.has_injected_modules(self._modules):
            altered.append("sys.modules")
        if is_after_join and os.getcwd() != self._folder:
            altered.append("the working folder")
        if altered:
            self._stop(f"the script changes {altered[0]} before it imports {name}")
            return False
        self._env_changes |= process_state.differences(self._env, os.environ)
        generators = process_state.generators(by_seed=True)
        self._used_generators.update(process_state.changed(self._generators, generators))
        lines = () if origins.is_standard(name) else callers.of_current_import()
        for line in lines:  # a file may be run without being imported, as by `runpy`
            self._note_source(line.file)
        entry = RecordedImport(
            name,
            file,
            tuple(map(str, sys.path)),
            os.getcwd(),
            dict(self._env_changes),
            tuple(sorted(self._used_generators)),
            is_after_join=is_after_join,
            callers=lines,
            latest_source=next(reversed(self._source_mtimes), None) if lines else None,
        )
        self._open_files = process_state.files_being_written()
        self._mapped = native.mapped_libraries() if process_state.has_gpu_context() else None
        # A module's lock lives exactly as long as its import, whose end no public API reports.
        lock = importlib._bootstrap._get_module_lock(name)  # type: ignore[attr-defined]
        weakref.finalize(lock, self._end, entry, private_memory(os.getpid())).atexit = False
        return True

    def _end(self, entry: RecordedImport, size_before: int) -> None:
        with contextlib.suppress(Exception):
            if entry.name in sys.modules and not self._is_over:
                self._keep(entry, private_memory(os.getpid()) - size_before)
            self._save_state()
        self._is_in_import = False

    def _keep(self, entry: RecordedImport, size: int) -> None:
        """Adds a finished import to the record, or stops if a standby must not make it."""
        if self._mapped is not None:
            entry = replace(
                entry, shared_libraries=tuple(sorted(native.mapped_libraries() - self._mapped))
            )
        self._bytes_left -= len(codec.dumps(entry))
        # With autoInit, the rank joins its peers and starts CUDA inside the import of its
        # framework. That is not the framework's own doing, so it does not count.
        is_framework = entry.name in ("torch", "jax")
        if self._bytes_left < 0:
            self._stop("the script has too many imports")
        elif not (entry.is_after_join or is_framework) and process_state.has_joined_or_stepped():
            self._stop(f"importing {entry.name} joins the other ranks")
        elif not is_framework and (files := process_state.files_being_written() - self._open_files):
            self._stop(f"importing {entry.name} opens {min(files)} for writing")
        else:
            had_gpu_context = not is_framework and process_state.has_gpu_context()
            self._imports.append(replace(entry, had_gpu_context=had_gpu_context))
            self._memory_bytes += max(size, 0)

    def _note_source(self, file: str | None) -> None:
        """Notes when one of the user's files was last edited, so that a standby notices an edit."""
        file = file and os.path.abspath(file)
        if file and file not in self._source_mtimes and self._bytes_left > 0:
            self._bytes_left -= len(codec.dumps(file)) + _TIME_BYTES
            with contextlib.suppress(OSError):
                self._source_mtimes[file] = os.stat(file).st_mtime_ns

    def _stop(self, reason: str) -> None:
        self._is_over, self._stop_reason = True, reason

    def _save_state(self) -> None:
        """Saves the process state. Any difference at the next import is the script's doing."""
        self._env, self._generators = dict(os.environ), process_state.generators(by_seed=True)
        self._settings, self._modules = process_state.import_settings(), sys.modules.copy()
