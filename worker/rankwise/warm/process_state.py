"""Reads the process state that both a script and an import can change or depend on.

For such state it matters which of the two runs first, so a standby has to compare it.
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import pickle
import random
import signal
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from rankwise.probe.groups import C10D
from rankwise.probe.steps import STEPS
from rankwise.warm import native


def generators(by_seed: bool = False) -> dict[str, object]:
    """The state of each global random generator that exists so far.

    `by_seed` reads only the seed of PyTorch's. Its state is a tensor, which a running script's
    tracing or fake mode must not get to see.
    """
    states: dict[str, object] = {"random": random.getstate()}
    with contextlib.suppress(KeyError, AttributeError):
        states["numpy.random"] = pickle.dumps(sys.modules["numpy.random"].get_state(legacy=False))
    with contextlib.suppress(KeyError, AttributeError):
        torch = sys.modules["torch"].default_generator
        states["torch"] = torch.initial_seed() if by_seed else torch.get_state().tolist()
    return states


def settings() -> dict[str, object]:
    """The settings that an early import must not change, keyed by their names in a message."""
    root = getattr(sys.modules.get("logging"), "root", None)
    return {
        "a signal's handler": [signal.getsignal(number) for number in signal.valid_signals()],
        "the root logger": (list(root.handlers), root.level) if root else ([], 30),
        "sys.stdout or sys.stderr": (sys.stdout, sys.stderr),
        "sys.argv": list(sys.argv),
        "the working folder": os.getcwd(),
    }


def import_settings() -> dict[str, object]:
    """The settings that an import can depend on, and that a standby cannot reproduce for it."""
    return {
        "sys.stdout or sys.stderr": (sys.stdout, sys.stderr),
        "sys.meta_path": list(sys.meta_path),
        "sys.argv": sys.argv[1:],
        "its CPU affinity": os.sched_getaffinity(0) if sys.platform == "linux" else None,
        "which warnings are errors": [entry for entry in warnings.filters if entry[0] == "error"],
    }


def has_injected_modules(before: Mapping[str, object]) -> bool:
    """Whether the script has put its own entries in `sys.modules`.

    It may put None there to make an import fail, or a stand-in for a missing library.
    """
    new = [
        module
        for name, module in sys.modules.copy().items()
        if before.get(name, before) is not module
    ]
    return any(file_of(module) is None and not _members(module).get("__spec__") for module in new)


def file_of(module: object) -> str | None:
    return _members(module).get("__file__")


def _members(module: object) -> Mapping[str, Any]:
    """The module's attributes, read without triggering a lazy module's import."""
    with contextlib.suppress(AttributeError):
        members: Mapping[str, Any] = object.__getattribute__(module, "__dict__")
        return members
    return {}


def changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """The keys of `before` whose values differ in `after`."""
    return [name for name, value in before.items() if after.get(name) != value]


def differences(
    before: Mapping[str, str | None], after: Mapping[str, str]
) -> dict[str, str | None]:
    """The variables that differ, with their new values. None stands for a deleted one."""
    names = sorted(before.keys() | after.keys())
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@functools.cache  # all that a standby loaded is mapped by the first call
def is_named_by_native_code(variable: str) -> bool:
    """Whether loaded native code may read this variable.

    Its reads cannot be observed, but the variable's name is then among its constants.
    """
    try:
        return native.mentions(native.mapped_libraries(), [os.fsencode(variable) + b"\0"])
    except OSError:
        return True


def files_being_written() -> set[str]:
    """The files that are open for writing, except for appending.

    A standby that repeated the import which opened one would overwrite the running rank's file.
    """
    found = set()
    for fd in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(int(fd), fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if mode in (os.O_WRONLY, os.O_RDWR) and os.path.isfile(link := f"/dev/fd/{fd}"):
                found.add(os.path.realpath(link))
    return {path for path in found if os.path.exists(path)}


def has_joined_or_stepped() -> bool:
    """Whether this rank has joined its peers or taken a step, so cannot start over alone."""
    world = getattr(sys.modules.get(C10D), "_world", None)
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return bool(STEPS.ticks or getattr(world, "default_pg", None) or getattr(jax, "client", None))


def has_gpu_context() -> bool:
    """Whether a GPU context exists, by PyTorch or a loaded CUDA driver. It starts neither."""
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))  # before cuInit this fails, and leaves it at 0
    return any(
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active)) == 0
        and is_active.value
        for device in range(count.value)
    )


def has_children() -> bool:
    with contextlib.suppress(ChildProcessError, AttributeError):  # macOS has no waitid
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False
