"""What a script and an import can both change, so that it matters which of them comes first."""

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

    PyTorch's state is a tensor, which a script's tracing or fake mode must not get to see.
    """
    states: dict[str, object] = {"random": random.getstate()}
    with contextlib.suppress(KeyError, AttributeError):
        states["numpy.random"] = pickle.dumps(sys.modules["numpy.random"].get_state(legacy=False))
    with contextlib.suppress(KeyError, AttributeError):
        torch = sys.modules["torch"].default_generator
        states["torch"] = torch.initial_seed() if by_seed else torch.get_state().tolist()
    return states


def settings() -> dict[str, object]:
    """By what each is called in a message."""
    root = getattr(sys.modules.get("logging"), "root", None)
    return {
        "a signal's handler": [signal.getsignal(it) for it in signal.valid_signals()],
        "the root logger": (list(root.handlers), root.level) if root else ([], 30),
        "sys.stdout or sys.stderr": (sys.stdout, sys.stderr),
        "sys.argv": list(sys.argv),
        "the working folder": os.getcwd(),
    }


def import_settings() -> dict[str, object]:
    """Those that an import would meet, and that a standby cannot set up for it."""
    return {
        "sys.stdout or sys.stderr": (sys.stdout, sys.stderr),
        "sys.meta_path": list(sys.meta_path),
        "sys.argv": sys.argv[1:],
        "its CPU affinity": os.sched_getaffinity(0) if sys.platform == "linux" else None,
        "which warnings are errors": [it for it in warnings.filters if it[0] == "error"],
    }


def has_planted_modules(before: Mapping[str, object]) -> bool:
    """Such as None, to make an import fail, or a stand-in for a missing library."""
    new = [it for name, it in sys.modules.copy().items() if before.get(name, before) is not it]
    return any(file_of(it) is None and not _members(it).get("__spec__") for it in new)


def file_of(module: object) -> str | None:
    return _members(module).get("__file__")


def _members(module: object) -> Mapping[str, Any]:
    """Without waking a lazy module."""
    with contextlib.suppress(AttributeError):
        members: Mapping[str, Any] = object.__getattribute__(module, "__dict__")
        return members
    return {}


def changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name, value in before.items() if after.get(name) != value]


def differences(
    before: Mapping[str, str | None], after: Mapping[str, str]
) -> dict[str, str | None]:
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
    """Such code reads variables unseen, but the name is then among its constants."""
    try:
        return native.mentions(native.mapped_libraries(), [os.fsencode(variable) + b"\0"])
    except OSError:
        return True


def files_being_written() -> set[str]:
    """A second import would write over these, beside the rank that is using them."""
    found = set()
    for fd in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(int(fd), fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if mode in (os.O_WRONLY, os.O_RDWR) and os.path.isfile(link := f"/dev/fd/{fd}"):
                found.add(os.path.realpath(link))
    return {it for it in found if os.path.exists(it)}


def is_under_way() -> bool:
    """Whether this rank has met its peers or taken a step."""
    world = getattr(sys.modules.get(C10D), "_world", None)
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return bool(STEPS.beats or getattr(world, "default_pg", None) or getattr(jax, "client", None))


def has_gpu_context() -> bool:
    """Asks PyTorch, and CUDA's driver if something has loaded it. It starts neither."""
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
