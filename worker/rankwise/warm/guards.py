"""Stops an import in a standby before it does what only a rank may do."""

import contextlib
import ctypes
import gc
import os
import re
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from rankwise.library import origins
from rankwise.probe.groups import C10D
from rankwise.protocol.standby import ARGUMENTS
from rankwise.startup import PER_ATTEMPT, POSITION
from rankwise.warm import arguments
from rankwise.warm.position import IndirectReads, ListedName

# Stands in `reads` for all variables, when code iterates over the environment.
EVERY_NAME = "="
# What starts a GPU, by module and function. A standby has not chosen its device yet.
_GPU_INITIALIZERS = {
    ("torch._C", "_cuda_init"): "starts CUDA",
    ("jax._src.xla_bridge", "_init_backend"): "starts JAX's devices",
}
_ASKS_ABOUT_GROUP = "asks about the process group"


class _Placeholder(str):
    """Stands for a per-attempt variable when code iterates over the environment.

    If one is still referenced after the import, the library has kept a copy that will be stale.
    """


class ImportGuards:
    """Patches the environment, CUDA's start and the process group while a standby imports.

    The standby wraps each import in `around_import`, which undoes every patch afterwards. `abort`
    is called with what a forbidden import was about to do, and never returns. `throttle` is called
    before each module is looked up, and `before_read` before a variable is.
    """

    def __init__(
        self,
        abort: Callable[[str], NoReturn],
        throttle: Callable[[], None],
        before_read: Callable[[str], None],
    ) -> None:
        self.reads: set[str] = set()  # the variables that the latest import has read
        self.looked_up: set[str] = set()  # the top-level modules that it has looked for
        self._abort, self._throttle, self._before_read = abort, throttle, before_read
        self.watches_arguments = False  # if so, `reads` has ARGUMENTS once an import uses them
        self._indirect: IndirectReads | None = None
        self._placeholders: list[weakref.ref[_Placeholder]] = []
        self._path: list[str] = []
        self._until_release, self._until_the_end = contextlib.ExitStack(), contextlib.ExitStack()
        self._unguarded = dict(_GPU_INITIALIZERS)
        self._needs_group_guard = False

    @contextlib.contextmanager
    def around_import(
        self, is_after_join: bool, follows_cuda: bool, set_by_script: Iterable[str]
    ) -> Iterator[IndirectReads]:
        """Guards one import.

        The flags say whether a cold rank might have joined its peers, or started CUDA, by then.
        Native code is watched for the position variables, and for those in `set_by_script`.
        """
        self.reads, self.looked_up, self._path = set(), set(), sys.path[:]
        self._unguarded, self._needs_group_guard = dict(_GPU_INITIALIZERS), is_after_join
        sys.meta_path.insert(0, self)
        with self._until_release, self._until_the_end:
            self._indirect = indirect = IndirectReads(set_by_script)
            self._watch_environment(indirect)
            if self.watches_arguments:
                self._watch_arguments()
            self._guard_frameworks()
            if follows_cuda:
                self._guard_ctypes()
            yield indirect
        sys.meta_path.remove(self)
        if any(reference() is not None for reference in self._placeholders):
            gc.collect()
        if any(reference() is not None for reference in self._placeholders):
            self._abort("keeps a copy of the environment")

    def release(self) -> None:
        """Lifts the guards on variables and paths. The rank still has no device or peers."""
        self._until_release.close()
        self._path = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> None:
        """Finds nothing, but runs before each module: it stops imports of the user's own code."""
        self._throttle()
        if self._indirect:
            self._indirect.before_module(name)
        self._guard_frameworks()
        if path is None:
            self.looked_up.add(name)
        if path is None and self._path and (spec := origins.find(name)):
            file = origins.file_of(spec)
            # A library may put generated code on the path.
            added = tuple(os.path.join(entry, "") for entry in sys.path if entry not in self._path)
            if file and not origins.is_installed(file) and not file.startswith(added):
                self._abort(f"imports {name}, which is not installed")

    def _watch_environment(self, indirect: IndirectReads) -> None:
        kind = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__
        start_program = subprocess.Popen.__init__

        def getitem(environ: Any, name: Any) -> Any:
            if isinstance(name, _Placeholder):
                self._placeholders.append(weakref.ref(placeholder := _Placeholder()))
                return placeholder
            if isinstance(name, ListedName):
                return indirect.listed_value(name, get(environ, name))
            if (text := os.fsdecode(name)) in PER_ATTEMPT:
                self._abort(f"reads {text}, which changes with each attempt")
            self._before_read(text)
            self.reads.add(text)
            return get(environ, name)

        def names(environ: Any) -> Iterator[Any]:
            self.reads.add(EVERY_NAME)
            present = list(iterate(environ))
            if environ is not os.environ:
                return iter(present)
            listed = [ListedName(name) if name in POSITION else name for name in present]
            return iter([*listed, *map(_Placeholder, PER_ATTEMPT.difference(present))])

        def start_unwatched(*args: Any, **options: Any) -> None:
            with indirect.paused():
                start_program(*args, **options)

        self._until_release.callback(indirect.stop)
        _patch(self._until_release, subprocess.Popen, "__init__", start_unwatched)
        _patch(self._until_release, kind, "__getitem__", getitem)
        _patch(self._until_release, kind, "__iter__", names)

    def _watch_arguments(self) -> None:
        """This lasts beyond a release, which may come while a library is using the list."""

        def note() -> None:
            self.reads.add(ARGUMENTS)

        def wait_and_note() -> None:
            self._before_read(ARGUMENTS)
            note()

        for name in ("argv", "orig_argv"):
            self._until_the_end.enter_context(arguments.watching(name, wait_and_note, note))

    def _guard_frameworks(self) -> None:
        """Guards each framework once it is loaded, since the same import may go on to use it."""
        for (module, name), action in list(self._unguarded.items()):
            if hasattr(sys.modules.get(module), name):
                del self._unguarded[module, name]
                _patch(self._until_the_end, sys.modules[module], name, self._aborting(action))
        world = getattr(sys.modules.get(C10D), "_World", None)
        if self._needs_group_guard and hasattr(world, "default_pg"):
            self._needs_group_guard, abort = False, self._aborting(_ASKS_ABOUT_GROUP)
            _patch(self._until_the_end, world, "default_pg", property(self._default_group, abort))

    def _guard_ctypes(self) -> None:
        """Through ctypes, Python code can call CUDA's libraries without PyTorch."""
        load = ctypes.CDLL.__init__

        def guarded(library: ctypes.CDLL, name: Any, *args: Any, **options: Any) -> None:
            if re.match(r"lib(cu[a-z]+|nccl|amdhip64)\.so", os.path.basename(str(name))):
                self._abort(f"loads {name}")
            load(library, name, *args, **options)

        _patch(self._until_the_end, ctypes.CDLL, "__init__", guarded)

    def _default_group(self, _: object) -> None:
        """Stands in for the default group, and aborts if a library asks for it.

        `is_initialized`, `get_rank` and the like all come here, through `group.WORLD`. PyTorch's
        own modules may ask: they use it as a default argument, where None means the same.
        """
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if caller == C10D or not caller.startswith("torch."):
            self._abort(_ASKS_ABOUT_GROUP)

    def _aborting(self, action: str) -> Callable[..., NoReturn]:
        return lambda *_: self._abort(action)


def _patch(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    """Sets an attribute until `undo` is closed."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
