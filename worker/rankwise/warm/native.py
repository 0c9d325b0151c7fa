"""What the native code in a process can do, judged by the names among its constants."""

import mmap
import os
from collections.abc import Iterable, Sequence

# A library that calls CUDA or ROCm links to one of these, or opens it by name.
_GPU_LIBRARIES = (b"libcuda", b"libcublas", b"libnccl", b"_cuda.so", b"libamdhip", b"_hip.so")


def mapped_libraries() -> set[str]:
    """The files from which this process runs code. Raises OSError where there is no /proc."""
    with open("/proc/self/maps", "rb") as maps:
        paths = {line.split(None, 5)[-1].strip() for line in maps if b" r-xp " in line}
    return {os.fsdecode(path) for path in paths if path.startswith(b"/")}


def mentions(libraries: Iterable[str], names: Sequence[bytes]) -> bool:
    """Whether any of the library files contains any of the names."""
    for path in libraries:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            if any(code.find(name) >= 0 for name in names):
                return True
    return False


def may_use_gpu(libraries: Iterable[str]) -> bool:
    """Whether any of the libraries names a GPU runtime, or cannot be read."""
    try:
        return mentions(libraries, _GPU_LIBRARIES)
    except OSError:
        return True
