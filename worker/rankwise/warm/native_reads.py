"""Sees which environment variables native code looks up.

`getenv` cannot be hooked from Python. But it reads past an entry's name only if that name matches.
So the rest of a watched entry is put on a memory page of its own, which is not mapped in until
something reads it. Linux shows in /proc/self/pagemap whether that has happened.
"""

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterable

# Nothing looks this variable up, so it is read only when the whole environment is.
UNUSED = "UNUSED_BY_RANKWISE"
_PAGE = mmap.PAGESIZE
_ENTRY_BYTES, _IS_PRESENT = 8, 1 << 63  # of a page in /proc/self/pagemap
_LIBC = ctypes.CDLL(None)
_LIBC.getenv.restype = ctypes.c_char_p


class NativeReads:
    """Watches variables in the C library's environment, of which `os.environ` is only a copy."""

    def __init__(self, names: Iterable[str]) -> None:
        """Starts watching `UNUSED`, and those of the variables that are set."""
        os.putenv(UNUSED, "")
        self._entries: dict[str, _Entry | None] = {}
        for name in (*names, UNUSED):
            if (value := _LIBC.getenv(os.fsencode(name))) is not None:
                self._entries[name] = entry = _entry(os.fsencode(name), value)
                if entry:
                    _LIBC.putenv(ctypes.c_void_p(entry.address))
        self.take()

    def take(self) -> set[str]:
        """The variables that were read since the last call, or all where that cannot be seen."""
        return {name for name, entry in self._entries.items() if not entry or entry.take_read()}

    def close(self) -> None:
        """The other entries stay, since they work like any."""
        os.unsetenv(UNUSED)


class _Entry:
    """An entry for the environment whose name ends one page, and whose `=value` begins the next."""

    def __init__(self, name: bytes, value: bytes) -> None:
        text = b"%s=%s\0" % (name, value)
        self._memory = mmap.mmap(-1, _PAGE + len(text) - len(name))  # shared, so it outlasts unmaps
        # It must outlive the interpreter, since C++ destructors call `getenv` after that has ended.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        self._memory[_PAGE - len(name) :] = text
        self._second_page = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) + _PAGE
        self.address = self._second_page - len(name)
        # This keeps the kernel from mapping the second page in along with the first.
        self._memory.madvise(mmap.MADV_RANDOM, _PAGE)

    def take_read(self) -> bool:
        """Whether the second page is mapped in. It is unmapped again."""
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as pages:
                pages.seek(self._second_page // _PAGE * _ENTRY_BYTES)
                flags = int.from_bytes(pages.read(_ENTRY_BYTES), sys.byteorder)
        except OSError:
            return True
        if flags & _IS_PRESENT:
            self._memory.madvise(mmap.MADV_DONTNEED, _PAGE)
        return bool(flags & _IS_PRESENT)


@functools.cache  # this also keeps each for good, as a library may keep a pointer into it
def _entry(name: bytes, value: bytes) -> _Entry | None:
    """None if this system does not show which pages have been read."""
    try:
        entry = _Entry(name, value)
    except (OSError, IndexError):
        return None
    return entry if entry.take_read() and not entry.take_read() else None
