"""The stamp at the start of a rank's file in a slot, which says what snapshot the file holds.

Whoever writes to such a file erases its stamp first, and writes the new one last. So a kill at any
moment leaves either a whole snapshot or no stamp, and nobody else has to keep a record.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.protocol import codec
from rankwise.protocol.snapshots import Copy

STAMP_BYTES = 4096


@dataclass(frozen=True)
class Stamp:
    part: Copy
    # Where the rank's description of its state is in the file. Only ranks read that.
    offset: int
    length: int


def write_stamp(fd: int, stamp: Stamp | None) -> None:
    text = codec.dumps(stamp).encode(errors="replace") if stamp else b""
    os.pwrite(fd, text.ljust(STAMP_BYTES, b"\0"), 0)


def read_stamp(fd: int) -> Stamp | None:
    try:
        return codec.loads(Stamp, os.pread(fd, STAMP_BYTES, 0).rstrip(b"\0"))
    except ValueError:
        return None


def used_bytes(fd: int) -> int:
    """Where the snapshot in a file ends. The file may be longer, from a larger one before."""
    return stamp.offset + stamp.length if (stamp := read_stamp(fd)) else 0


def part_in(files: Sequence[int]) -> Copy | None:
    """What the files of one node's ranks hold, if they all hold the same snapshot."""
    parts = {stamp.part if (stamp := read_stamp(fd)) else None for fd in files}
    return parts.pop() if len(parts) == 1 else None
