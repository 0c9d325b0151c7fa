"""Imports a script's libraries ahead of time, and waits to become its rank."""

import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from rankwise.library import origins
from rankwise.protocol.standby import ARGUMENTS, RecordedImport, StandbyOrder, StandbyReport
from rankwise.startup import AUTO_INIT, DATA_VERSION, POSITION, position_in
from rankwise.warm import edits, leading_imports, native, process_state
from rankwise.warm.connection import AgentConnection
from rankwise.warm.guards import EVERY_NAME, ImportGuards
from rankwise.warm.import_check import ImportCheck, PreloadedImport

# Without privileges a lowered priority cannot be raised again, so a standby throttles itself
# instead. Time in which it did not get to run shows that others want the CPU or the disk. It then
# sleeps for a multiple of that time, capped at a multiple of its own CPU time so that it does
# finish.
_SLICE_SECONDS, _SLEEP_PER_WAIT, _MAX_SLEEP_PER_WORK = 0.01, 3, 4


class Standby:
    """The life of a standby before its script runs: it imports libraries and waits for release.

    `entry` creates one and calls `wait`. The script must never run before the release, and must not
    be able to tell a warm start from a cold one. On any doubt the standby tells the agent why, and
    if it is released all the same, it executes its command again.

    Its rank and the job's size are guesses. An import may rely on those that the agent expects to
    be right. At one that is undecided, the import pauses until the release brings the true value.
    """

    def __init__(self, fd: int) -> None:
        self._connection, self._original_env = AgentConnection(fd), dict(os.environ)
        self._guards = ImportGuards(self._give_up, self._throttle, self._pause_if_undecided)
        self._loaded: list[PreloadedImport] = []
        self._file_versions: dict[str, object] = {}  # the version of each file that it has loaded
        self._order = StandbyOrder()  # the first, which says what to load
        # The top-level modules that the imports have looked for, by `sys.path` and working folder.
        self._looked_up: dict[tuple[tuple[str, ...], str], set[str]] = {}
        self._has_used_generators = False
        self._recorded_position: dict[str, str] = {}
        self._undecided: frozenset[str] = frozenset()
        self._known_modules: set[str] = set()  # before the current import
        self._open_files: set[str] = set()  # likewise
        self._settings: dict[str, object] = {}  # likewise
        self._first_skipped: str | None = None
        self._is_throttled = False
        self._env: dict[str, str] | None = None  # the rank's environment, once released
        self._env_updates: dict[str, str | None] = {}  # how that differs from the standby's
        self._current: str | None = None  # the module that is being imported
        self._slice = time.monotonic(), time.thread_time()

    def wait(self) -> ImportCheck:
        """Returns only when the script is to run, with the rank's environment in place."""
        try:
            self._load_all(self._connection.receive(None) or StandbyOrder())
        except BaseException as error:
            self._give_up(f"fails with {error!r}")
        self._current = None
        if self._env is None:
            self._report_loaded()
        env = self._await_release()
        stale = [
            file for file, version in self._file_versions.items() if _file_version(file) != version
        ]
        if stale:
            self._give_up(f"{stale[0]} has changed")
        # Set them again, since undoing an import's recorded changes may have overwritten them.
        process_state.set_variables(self._env_updates)
        importlib.invalidate_caches()
        try:
            is_edited = self._follow_edits()
        except edits.ImportsChanged as change:
            self._give_up(str(change), is_record_outdated=change.is_lasting)
        except Exception as error:
            self._give_up(f"comparing the user's files fails with {error!r}")
        return ImportCheck(self._loaded, self._connection, env, self._has_moved, is_edited)

    def _follow_edits(self) -> bool:
        """Checks the imports against the user's files as they are now. Returns if those differ."""
        for (path, folder), names in self._looked_up.items():
            edits.check_shadows(names, path, folder)
        imports, is_edited = [preloaded.entry for preloaded in self._loaded], False
        if record := self._order.import_record:
            changes = edits.Edits(record, self._order.sources)
            imports = changes.carry_over(imports, self._has_used_generators)
            if record.data_version != os.environ.get(DATA_VERSION):
                edits.check_unconditional(imports)
            is_edited = bool(changes)
        elif script := leading_imports.script():
            imports = leading_imports.carry_over(imports, *script)
        self._loaded = [
            replace(preloaded, entry=entry)
            for preloaded, entry in zip(self._loaded, imports, strict=True)
        ]
        return is_edited

    @property
    def _has_moved(self) -> bool:
        """Whether it has been released at another rank or size than that of its import record."""
        return self._env is not None and self._recorded_position not in ({}, position_in(self._env))

    @property
    def _reads(self) -> set[str]:
        """The variables that the imports so far have read."""
        return self._guards.reads.union(*(preloaded.reads for preloaded in self._loaded))

    def _report_loaded(self, pause_reason: str | None = None) -> None:
        self._connection.send(
            StandbyReport(
                skipped=self._first_skipped,
                position_reads=tuple(self._reads & {*POSITION, ARGUMENTS}),
                pause_reason=pause_reason,
            )
        )

    def _load_all(self, order: StandbyOrder) -> None:
        """Makes the recorded imports in order, until one is unsafe or the standby is released."""
        self._order = order
        self._is_throttled, record = order.is_throttled, order.import_record
        imports = list(record.imports if record else ())
        self._undecided = frozenset(order.undecided)
        self._guards.watches_arguments = order.watches_arguments
        if record:
            self._recorded_position = record.position
        elif script := leading_imports.script():
            imports = leading_imports.first_imports(*script)
        for entry in imports:
            self._receive_orders(0)
            if self._env is not None:
                return
            if entry.had_gpu_context and not self._cannot_start_gpu(entry, order.unsafe_modules):
                self._first_skipped = self._first_skipped or entry.name
            elif entry.name in order.unsafe_modules:
                return
            else:
                self._current = entry.name
                with _as_recorded(entry, record.program if record else sys.argv[0]):
                    self._load(entry, is_first=not record)

    def _cannot_start_gpu(self, entry: RecordedImport, unsafe_modules: Sequence[str]) -> bool:
        """Whether an import is safe although CUDA had started by its end in the recorded rank.

        That rank could not tell whether the import creates a context. The guards stop Python code
        before it reaches CUDA, but not a library's native code.
        """
        package = entry.name.partition(".")[0]
        if package in sys.modules or origins.is_standard(package):
            return True
        # After one is left out, a later one may be what first loads its native code.
        if self._first_skipped or entry.name in unsafe_modules or entry.shared_libraries is None:
            return False
        return not native.may_use_gpu(entry.shared_libraries)

    def _load(self, entry: RecordedImport, is_first: bool) -> None:
        """Makes one import, and gives up if it has an effect that depends on when it runs.

        `is_first` says that no code of the script's comes before this import.
        """
        self._settings, generators = process_state.settings(), process_state.generators()
        self._known_modules, path = set(sys.modules), sys.path[:]
        self._open_files = process_state.files_being_written() if self._undecided else set()
        is_new_package = entry.name.partition(".")[0] not in sys.modules
        is_after_join = entry.is_after_join or AUTO_INIT in os.environ
        follows_cuda = entry.had_gpu_context and is_new_package
        assumed = frozenset(entry.env_changes if entry.is_after_join else ())
        with self._guards.around_import(is_after_join, follows_cuda, assumed) as indirect:
            __import__(entry.name, fromlist=entry.fromlist)
        indirect_reads = indirect.result()
        self._check_position(indirect_reads & POSITION)
        reads, has_gpu = frozenset(self._guards.reads), process_state.has_gpu_context()
        altered = process_state.changed(self._settings, process_state.settings())
        advanced = process_state.changed(generators, process_state.generators())
        self._has_used_generators |= bool(advanced)
        self._looked_up.setdefault((entry.path, entry.folder), set()).update(self._guards.looked_up)
        drawn = set(advanced) & set(entry.used_generators)
        altered += [f"the state of {name}'s generator" for name in drawn]
        altered += [
            name for name, value in entry.env_changes.items() if os.environ.get(name) != value
        ]
        if altered and not is_first:
            self._give_up(f"changes {altered[0]}")
        if entry.is_after_join and (unchecked := reads & entry.env_changes.keys()):
            self._give_up(f"reads {min(unchecked)}, which the script sets")
        if sys.path[: len(path)] != path:  # the script's own folder would come to precede it
            self._give_up("changes the order of sys.path")
        if has_gpu:
            self._give_up("starts CUDA")
        if self._env is None and process_state.has_children():
            self._give_up("leaves a process running")
        if self._env is not None and (self._has_moved or self._undecided):
            reads |= {EVERY_NAME}  # the end of this import was not watched
        else:
            assumed &= indirect_reads
        entry = replace(entry, had_gpu_context=False)
        self._loaded.append(PreloadedImport(entry, reads, self._note_new_modules(), assumed))

    def _note_new_modules(self) -> frozenset[str]:
        """Returns the modules that the current import has loaded, and notes their files."""
        modules = frozenset(sys.modules.keys() - self._known_modules)
        files = filter(None, (process_state.file_of(sys.modules.get(module)) for module in modules))
        self._file_versions = {file: _file_version(file) for file in files} | self._file_versions
        return modules

    def _check_position(self, indirect_reads: set[str]) -> None:
        """Gives up if the import that has just ended relied on a guess that is or may be wrong."""
        self._guards.reads |= indirect_reads
        if self._env is None and (undecided := self._guards.reads & self._undecided):
            self._give_up(f"may read {min(undecided)}, which is not decided yet")
        self._check_unchanged(indirect_reads)

    def _pause_if_undecided(self, variable: str) -> None:
        """Called before an import reads a variable. What it has loaded so far stays warm."""
        if variable not in self._undecided or self._env is not None:
            return
        # A file that it is writing may be a lock, for which running ranks would then wait.
        is_busy = process_state.files_being_written() - self._open_files
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not (is_busy or process_state.has_children()):
            self._note_new_modules()
            self._report_loaded(
                f"importing {self._current} reads {variable}, which is not decided yet"
            )
            self._await_release()

    def _throttle(self) -> None:
        """Called between modules. It reads new orders, and sleeps if the standby is throttled."""
        elapsed = time.monotonic() - self._slice[0]
        if elapsed >= _SLICE_SECONDS:
            worked = time.thread_time() - self._slice[1]
            pause = min(_SLEEP_PER_WAIT * max(elapsed - worked, 0), _MAX_SLEEP_PER_WORK * worked)
            self._receive_orders(pause if self._is_throttled else 0)
            self._slice = time.monotonic(), time.thread_time()

    def _receive_orders(self, seconds: float | None) -> None:
        """Handles the agent's orders, waiting up to `seconds` for the first, or forever if None."""
        while self._env is None and (order := self._connection.receive(seconds)):
            self._is_throttled, seconds = order.is_throttled, 0
            if order.env is not None:
                self._release(order.env, order.changed_words)

    def _release(self, env: dict[str, str], changed_words: dict[int, str]) -> None:
        """Takes on the rank's environment. An import that is under way goes on as in a rank."""
        self._env, self._is_throttled = env, False
        self._guards.release()
        self._env_updates = {
            name: value for name, value in env.items() if self._original_env.get(name) != value
        }
        self._check_unchanged(self._reads)
        process_state.set_variables(self._env_updates)
        self._change_arguments(changed_words)

    def _change_arguments(self, words: dict[int, str]) -> None:
        if not words:
            return
        if ARGUMENTS in self._reads or -min(words) >= len(sys.argv):
            self._current = None
            self._give_up("the command has changed")
        for index, word in words.items():
            sys.argv[index] = sys.orig_argv[index] = word
        self._settings["sys.argv"] = list(sys.argv)  # the current import has not changed it

    def _check_unchanged(self, reads: set[str]) -> None:
        """Gives up if the release has changed one of these variables, which imports have read."""
        if stale := reads & self._env_updates.keys():
            self._current = None
            self._give_up(f"{min(stale)} has changed, and a library has read it on import")

    def _await_release(self) -> dict[str, str]:
        while self._env is None:
            self._receive_orders(None)
        return self._env

    def _give_up(self, reason: str, is_record_outdated: bool = False) -> NoReturn:
        """Tells the agent why this standby cannot start warm, and never returns.

        The agent then kills it and starts another. If the release was already on its way, this
        process executes its command again and runs as a cold rank.
        """
        name = self._current
        reason = f"importing {name} {reason}" if name else reason
        self._connection.send(StandbyReport(reason, name, is_record_outdated=is_record_outdated))
        env = self._env
        while env is None:
            env = (self._connection.receive(None) or StandbyOrder()).env
        self._connection.start_cold(env)


@contextlib.contextmanager
def _as_recorded(entry: RecordedImport, program: str) -> Iterator[None]:
    """Sets up the variables, path and folder that the script had at this import.

    They are restored afterwards, since the script will make those changes itself. What the library
    has changed is kept.
    """
    variables = {name: os.environ.get(name) for name in entry.env_changes}
    path, folder, placeholder = sys.path[:], os.getcwd(), sys.argv[0]
    process_state.set_variables(entry.env_changes)
    sys.path[:], sys.argv[0] = _merged(entry.path, path), program
    os.chdir(entry.folder)
    yield
    if os.getcwd() == entry.folder:
        os.chdir(folder)
    added = [item for item in sys.path if item not in entry.path]
    sys.path[:], sys.argv[0] = (_merged(path, added), placeholder)
    process_state.set_variables(variables)


def _merged(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [*first, *(item for item in second if item not in first)]


def _file_version(file: str) -> tuple[int, int] | None:
    """The file's modification time and size, or None if it is gone."""
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size
