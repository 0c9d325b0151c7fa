"""How much memory is in use, and how much more could be before something is killed for it."""

import re
import resource
from collections.abc import Iterator
from pathlib import Path

from rankwise.machine.limits import cgroups, read


def private_memory(pid: int) -> int:
    """A process's resident bytes without shared pages, such as libraries. 0 if unknown."""
    pages = [int(field) for field in read(Path(f"/proc/{pid}/statm")).split()]
    return (pages[1] - pages[2]) * resource.getpagesize() if pages else 0


class MemoryGauge:
    """Measures free memory. It finds the cgroups that have a limit once, when it is created."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._meminfo = root / "proc/meminfo"
        total = 1024 * _read_number(read(self._meminfo), "MemTotal:")
        self._limited = [
            (folder, is_v2)
            for folder, is_v2 in cgroups(root, "memory")
            if 0 < _limit(folder, is_v2) < total
        ]

    def free(self) -> int:
        """The bytes free under the tightest limit. Cached files count, as they can be dropped."""
        return min(
            [1024 * _read_number(read(self._meminfo), "MemAvailable:"), *self._below_limits()]
        )

    def _below_limits(self) -> Iterator[int]:
        for folder, is_v2 in self._limited:
            used = read(folder / ("memory.current" if is_v2 else "memory.usage_in_bytes"))
            stat, prefix = read(folder / "memory.stat"), "" if is_v2 else "total_"
            cached = sum(
                _read_number(stat, f"{prefix}{state}_file") for state in ("active", "inactive")
            )
            yield _limit(folder, is_v2) - int(used or 0) + cached


def _limit(folder: Path, is_v2: bool) -> int:
    text = read(folder / ("memory.max" if is_v2 else "memory.limit_in_bytes"))
    return int(text) if text.isdecimal() else 0


def _read_number(text: str, name: str) -> int:
    """The number after `name` in a file such as /proc/meminfo, or 0."""
    found = re.search(rf"^{name} +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0
