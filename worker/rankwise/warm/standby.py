"""Imports a script's libraries ahead of time, and waits to become its rank."""

import contextlib
import importlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from rankwise.protocol.standby import Import, StandbyOrder, StandbyReport
from rankwise.startup import AUTO_INIT
from rankwise.warm import native, preamble, surroundings
from rankwise.warm.gate import Gate, Loaded
from rankwise.warm.tripwires import Tripwires
from rankwise.warm.wire import Wire

# Without privileges a lowered priority cannot be raised again, so a standby paces itself instead.
# Time in which it did not get to run shows that others want the CPU or the disk. It then rests for
# a multiple of that time, though only for so many times its own work, or it would never finish.
_SLICE_SECONDS, _REST_PER_WAIT, _MAX_REST_PER_WORK = 0.01, 3, 4


class Standby:
    def __init__(self, fd: int) -> None:
        self._wire, self._original = Wire(fd), dict(os.environ)
        self._tripwires = Tripwires(self._give_up, self._rest)
        self._loaded: list[Loaded] = []
        self._files: dict[str, object] = {}
        self._sources: dict[str, int] = {}
        self._first_skipped: str | None = None
        self._is_paced = False
        self._env: dict[str, str] | None = None  # the rank's, once it is released
        self._news: dict[str, str | None] = {}  # what that has over the standby's
        self._current: str | None = None
        self._slice = time.monotonic(), time.thread_time()

    def wait(self) -> Gate:
        """Returns only when the script is to run, with the rank's environment in place."""
        try:
            self._load_all(self._wire.receive(None) or StandbyOrder())
        except BaseException as error:
            self._give_up(f"fails with {error!r}")
        self._current = None
        if self._env is None:
            self._wire.send(StandbyReport(skipped=self._first_skipped))
        env = self._await_release()
        stale = [it for it, mark in self._files.items() if _mark(it) != mark]
        # An edited script may no longer import what is loaded. Generated files may simply be gone.
        stale += [it for it, then in self._sources.items() if (_mark(it) or [then])[0] != then]
        if stale:
            self._give_up(f"{stale[0]} has changed")
        surroundings.set_variables(self._news)  # again, in case an import's were undone over them
        importlib.invalidate_caches()
        return Gate(self._loaded, self._wire, env)

    def _load_all(self, cue: StandbyOrder) -> None:
        self._is_paced, imports = cue.is_paced, list(cue.recipe.imports if cue.recipe else ())
        if cue.recipe:
            self._sources = cue.recipe.sources
        elif script := preamble.script():
            self._files[script[0]] = _mark(script[0])
            imports = preamble.first_imports(*script)
        for entry in imports:
            self._listen(0)
            if self._env is not None:
                return
            if entry.had_gpu and not self._is_sure_to_leave_gpu_alone(entry, cue.barred):
                self._first_skipped = self._first_skipped or entry.name
            elif entry.name in cue.barred:
                return
            else:
                self._current = entry.name
                with _as_recorded(entry, cue.recipe.program if cue.recipe else sys.argv[0]):
                    self._load(entry, is_first=not cue.recipe)

    def _is_sure_to_leave_gpu_alone(self, entry: Import, barred: Sequence[str]) -> bool:
        """For an import that came after CUDA had started, so that the rank could not tell.

        Tripwires stop Python code before it reaches CUDA, but not a library's native code.
        """
        package = entry.name.partition(".")[0]
        if package in sys.modules or package in sys.stdlib_module_names:
            return True
        # After one is left out, a later one may be what first loads its native code.
        if self._first_skipped or entry.name in barred or entry.native is None:
            return False
        return not native.may_use_gpu(entry.native)

    def _load(self, entry: Import, is_first: bool) -> None:
        """`is_first` says that no code of the script's comes before this import."""
        settings, generators = surroundings.settings(), surroundings.generators()
        known, path = set(sys.modules), sys.path[:]
        is_new_package = entry.name.partition(".")[0] not in sys.modules
        is_late = entry.is_late or AUTO_INIT in os.environ
        with self._tripwires.around_import(is_late, entry.had_gpu and is_new_package):
            __import__(entry.name, fromlist=entry.members)
        reads, has_gpu = frozenset(self._tripwires.reads), surroundings.has_gpu_context()
        altered = surroundings.changed(settings, surroundings.settings())
        drawn = set(surroundings.changed(generators, surroundings.generators())) & set(entry.used)
        altered += [f"the state of {it}'s generator" for it in drawn]
        altered += [name for name, value in entry.changes.items() if os.environ.get(name) != value]
        if altered and not is_first:
            self._give_up(f"changes {altered[0]}")
        if entry.is_late and (unchecked := reads & entry.changes.keys()):
            self._give_up(f"reads {min(unchecked)}, which the script sets")
        if sys.path[: len(path)] != path:  # the script's own folder would come to precede it
            self._give_up("changes the order of sys.path")
        if has_gpu:
            self._give_up("starts CUDA")
        if self._env is None and surroundings.has_children():
            self._give_up("leaves a process running")
        modules = frozenset(sys.modules.keys() - known)
        files = filter(None, (surroundings.file_of(sys.modules.get(it)) for it in modules))
        self._files |= {file: _mark(file) for file in files}
        self._loaded.append(Loaded(replace(entry, had_gpu=False), reads, modules))

    def _rest(self) -> None:
        elapsed = time.monotonic() - self._slice[0]
        if elapsed >= _SLICE_SECONDS:
            worked = time.thread_time() - self._slice[1]
            rest = min(_REST_PER_WAIT * max(elapsed - worked, 0), _MAX_REST_PER_WORK * worked)
            self._listen(rest if self._is_paced else 0)
            self._slice = time.monotonic(), time.thread_time()

    def _listen(self, seconds: float | None) -> None:
        while self._env is None and (cue := self._wire.receive(seconds)):
            self._is_paced, seconds = cue.is_paced, 0
            if cue.env is not None:
                self._release(cue.env)

    def _release(self, env: dict[str, str]) -> None:
        """It may come in the middle of an import, which then ends as it would in a rank."""
        self._env, self._is_paced = env, False
        self._tripwires.release()
        self._news = {name: it for name, it in env.items() if self._original.get(name) != it}
        reads = self._tripwires.reads.union(*(it.reads for it in self._loaded))
        if stale := reads & self._news.keys():
            self._current = None
            self._give_up(f"{min(stale)} has changed")
        surroundings.set_variables(self._news)

    def _await_release(self) -> dict[str, str]:
        while self._env is None:
            self._listen(None)
        return self._env

    def _give_up(self, reason: str) -> NoReturn:
        """The agent now starts another standby, unless its order to run is already on its way."""
        name = self._current
        self._wire.send(StandbyReport(f"importing {name} {reason}" if name else reason, name))
        env = self._env
        while env is None:
            env = (self._wire.receive(None) or StandbyOrder()).env
        self._wire.start_cold(env)


@contextlib.contextmanager
def _as_recorded(entry: Import, program: str) -> Iterator[None]:
    """The script's doings are undone afterwards, since it will do them itself. A library's stay."""
    variables = {name: os.environ.get(name) for name in entry.changes}
    path, folder, placeholder = sys.path[:], os.getcwd(), sys.argv[0]
    surroundings.set_variables(entry.changes)
    sys.path[:], sys.argv[0] = _joined(entry.path, path), program
    os.chdir(entry.folder)
    yield
    if os.getcwd() == entry.folder:
        os.chdir(folder)
    sys.path[:], sys.argv[0] = (
        _joined(path, [it for it in sys.path if it not in entry.path]),
        placeholder,
    )
    surroundings.set_variables(variables)


def _joined(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [*first, *(it for it in second if it not in first)]


def _mark(file: str) -> tuple[int, int] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size
