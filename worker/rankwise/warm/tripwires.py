"""Stops an import in a standby before it does what only a rank may do."""

import contextlib
import ctypes
import gc
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from rankwise.probe.groups import C10D
from rankwise.startup import PER_ATTEMPT
from rankwise.warm import origins

# In `reads`, for code that goes through all the variables' names.
EVERY_NAME = "="
# What starts a GPU, by module and function. A standby has not chosen its device yet.
_STARTERS = {
    ("torch._C", "_cuda_init"): "starts CUDA",
    ("jax._src.xla_bridge", "_init_backend"): "starts JAX's devices",
}
_ASKS = "asks about the process group"


class _Blank(str):
    """A variable that has no value yet, for code that goes through the whole environment."""


class Tripwires:
    """`trip` is told what the import is about to do."""

    def __init__(self, trip: Callable[[str], NoReturn], rest: Callable[[], None]) -> None:
        self.reads: set[str] = set()  # variables, during the latest import
        self._trip, self._rest = trip, rest
        self._blanks: list[weakref.ref[_Blank]] = []
        self._path: list[str] = []
        self._until_release, self._until_the_end = contextlib.ExitStack(), contextlib.ExitStack()
        self._starters = dict(_STARTERS)  # those without a guard yet
        self._needs_group_guard = False

    @contextlib.contextmanager
    def around_import(self, is_late: bool, follows_cuda: bool) -> Iterator[None]:
        """The flags say whether a cold rank might have met its peers, or started CUDA, by then."""
        self.reads, self._path = set(), sys.path[:]
        self._starters, self._needs_group_guard = dict(_STARTERS), is_late
        sys.meta_path.insert(0, self)
        with self._until_release, self._until_the_end:
            self._watch_environment()
            self._guard_frameworks()
            if follows_cuda:
                self._guard_ctypes()
            yield
        sys.meta_path.remove(self)
        if any(it() is not None for it in self._blanks):
            gc.collect()
        if any(it() is not None for it in self._blanks):
            self._trip("keeps a copy of the environment")

    def release(self) -> None:
        """The rank's variables are known now, though it has no device or peers yet."""
        self._until_release.close()
        self._path = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> None:
        self._rest()
        self._guard_frameworks()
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
            self.reads.add(EVERY_NAME)
            present = list(iterate(environ))
            missing = PER_ATTEMPT.difference(present) if environ is os.environ else ()
            return iter([*present, *map(_Blank, missing)])

        _replace(self._until_release, kind, "__getitem__", getitem)
        _replace(self._until_release, kind, "__iter__", names)

    def _guard_frameworks(self) -> None:
        """Each as soon as it is loaded, which may be by the very import that goes on to use it."""
        for (module, name), deed in list(self._starters.items()):
            if hasattr(sys.modules.get(module), name):
                del self._starters[module, name]
                _replace(self._until_the_end, sys.modules[module], name, self._tripper(deed))
        world = getattr(sys.modules.get(C10D), "_World", None)
        if self._needs_group_guard and hasattr(world, "default_pg"):
            self._needs_group_guard, trip = False, self._tripper(_ASKS)
            _replace(self._until_the_end, world, "default_pg", property(self._default_group, trip))

    def _guard_ctypes(self) -> None:
        """Through ctypes, Python code can call CUDA's libraries without PyTorch."""
        load = ctypes.CDLL.__init__

        def guarded(library: ctypes.CDLL, name: Any, *args: Any, **options: Any) -> None:
            if re.match(r"lib(cu[a-z]+|nccl|amdhip64)\.so", os.path.basename(str(name))):
                self._trip(f"loads {name}")
            load(library, name, *args, **options)

        _replace(self._until_the_end, ctypes.CDLL, "__init__", guarded)

    def _default_group(self, _: object) -> None:
        """`is_initialized`, `get_rank` and the like all come here, through `group.WORLD`.

        PyTorch's own modules use that as a default argument, where None means the same.
        """
        asker = sys._getframe(2).f_globals.get("__name__", "")
        if asker == C10D or not asker.startswith("torch."):
            self._trip(_ASKS)

    def _tripper(self, deed: str) -> Callable[..., NoReturn]:
        return lambda *_: self._trip(deed)


def _replace(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
