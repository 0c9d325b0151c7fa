"""Tells a file that can be copied from one that is only half written."""

import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from rankwise.agent.outputs.written import WrittenFile, open_for_writing

# A file is being written if it is open for that, or has changed this recently.
RECENT_SECONDS = 2.0
# One that has only been added to for this long is a log, which is worth having at any length.
LOG_SECONDS = 30.0
_ENDING_BYTES = 4096


@dataclass(frozen=True)
class Ending:
    """Where a file once ended, and with what."""

    size: int
    checksum: int
    time: float

    @staticmethod
    def of(path: Path, size: int) -> "Ending":
        with path.open("rb") as file:
            file.seek(max(0, size - _ENDING_BYTES))
            return Ending(size, zlib.crc32(file.read(min(size, _ENDING_BYTES))), time.monotonic())

    def is_still_in(self, path: Path) -> bool:
        return Ending.of(path, self.size).checksum == self.checksum


class Completeness:
    """Remembers the files that were being written in the round of copying before this one."""

    def __init__(self) -> None:
        self._earlier: dict[Path, Ending] = {}
        self._endings: dict[Path, Ending] = {}
        self._open: set[Path] = set()
        self._recent = self._idle_at = 0

    def begin_round(self, idle_at: int) -> None:
        """`idle_at` is the latest time, in nanoseconds, at which no rank was running."""
        self._earlier, self._endings = self._endings, {}
        self._idle_at, self._recent = idle_at, time.time_ns() - int(RECENT_SECONDS * 1e9)
        self._open = open_for_writing()

    def can_copy(self, file: WrittenFile, copied_bytes: int) -> bool:
        """`copied_bytes` is the size of the copy that this one would replace."""
        path, changed, size = file.path, file.status.st_ctime_ns, file.status.st_size
        if changed <= self._idle_at or (changed < self._recent and path not in self._open):
            return True
        earlier = self._earlier.get(path)
        if not (earlier and earlier.size and earlier.is_still_in(path)):
            self._endings[path] = Ending.of(path, size)
            return False
        self._endings[path] = earlier
        return size >= copied_bytes and time.monotonic() - earlier.time >= LOG_SECONDS
