"""The memory that holds a node's snapshots, and so outlives its ranks."""

import contextlib
import mmap
import os
import struct
import tempfile
from collections.abc import Sequence

from rankwise.protocol.sessions import Size
from rankwise.protocol.snapshots import SLOTS, SPAN_BYTES, Copy, Fetch, Snapshot
from rankwise.protocol.stamps import part_in, used_bytes, write_stamp

_STEP = struct.Struct("q")
_MFD_CLOEXEC = 1


def _new_file() -> int:
    """A file without a name. It counts against the pod's memory, but not against /dev/shm."""
    import ctypes  # conda's Python, which PyTorch's own images have, lacks `os.memfd_create`

    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (fd := int(create(b"rankwise-snapshot", _MFD_CLOEXEC))) >= 0:
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _allocated(fd: int) -> int:
    return 512 * os.fstat(fd).st_blocks


def _free_beyond(fd: int, length: int) -> None:
    """Makes a hole. If the file were cut short, a rank that still maps it could get SIGBUS."""
    start, size = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE, os.fstat(fd).st_size
    if size > start and _allocated(fd) > start:
        with (
            contextlib.suppress(OSError, AttributeError),  # only Linux can do it
            mmap.mmap(fd, size - start, offset=start) as rest,
        ):
            rest.madvise(mmap.MADV_REMOVE)


class Slot:
    """Room for one snapshot. The files are empty until somebody writes to them."""

    def __init__(self, procs: int) -> None:
        self.own = [_new_file() for _ in range(procs)]  # what differs from rank to rank
        self.shared = _new_file()  # the tensors that all ranks have alike, once for the node
        self.copy = [_new_file() for _ in range(procs)]  # another node's `own`

    @property
    def files(self) -> list[int]:
        return [*self.own, self.shared, *self.copy]

    def clear(self) -> None:
        for fd in (*self.own, *self.copy):
            write_stamp(fd, None)
        for fd in self.files:
            _free_beyond(fd, 0)

    def trim(self, sizes: Sequence[Size]) -> None:
        """Frees what only a larger state needed, once the ranks have taken a snapshot into it."""
        for fd, size in zip(self.own, sizes, strict=True):
            _free_beyond(fd, max(size.own, used_bytes(fd)))
        _free_beyond(self.shared, max(size.shared for size in sizes))
        for fd in self.copy:  # what it holds is from before that snapshot
            write_stamp(fd, None)
            _free_beyond(fd, 0)

    def reusable_bytes(self, sizes: Sequence[Size], has_peer: bool) -> int:
        """How much of what a snapshot of these sizes needs is allocated already."""
        own = [size.own for size in sizes]
        needs = [*own, max(size.shared for size in sizes), *(one * has_peer for one in own)]
        return sum(min(_allocated(fd), need) for fd, need in zip(self.files, needs, strict=True))


class SnapshotMemory:
    """Two slots, so that one is whole while the other is written. Ranks write to them directly."""

    def __init__(self, procs: int) -> None:
        self.slots = [Slot(procs) for _ in SLOTS]
        # Each rank keeps its step in one of these, where the agent can read it after a kill.
        self._steps = [_new_file() for _ in range(procs)]
        self.forget_steps()

    @property
    def allocated_bytes(self) -> int:
        return sum(_allocated(fd) for slot in self.slots for fd in slot.files)

    @property
    def step(self) -> int | None:
        step = max(_STEP.unpack(os.pread(fd, _STEP.size, 0))[0] for fd in self._steps)
        return step if step >= 0 else None

    def held(self) -> tuple[Copy, ...]:
        return tuple(part for slot in self.slots if (part := part_in(slot.own)))

    def copies(self) -> tuple[Copy, ...]:
        return tuple(part for slot in self.slots if (part := part_in(slot.copy)))

    def files_with(self, node: int, snapshot: Snapshot) -> Sequence[int] | None:
        """The files that hold this node's part of the snapshot, be it our own or a copy."""
        slot = self.slots[snapshot.slot or 0]
        for files in (slot.own, slot.copy):
            if (part := part_in(files)) and (part.node, part.snapshot.key) == (node, snapshot.key):
                return files
        return None

    def read(self, request: Fetch) -> bytes | None:
        """The bytes of the request's span, or None if they are not here."""
        span, files = request.span, self.files_with(request.node, request.snapshot)
        if not (span and files and 0 <= span.local_rank < len(files)):
            return None
        data = os.pread(files[span.local_rank], min(span.length, SPAN_BYTES), span.offset)
        is_whole = len(data) == span.length and self.files_with(request.node, request.snapshot)
        return data if is_whole else None

    def older_slot(self) -> Slot:
        """The one that does not hold the newest snapshot."""
        return min(
            self.slots, key=lambda slot: part.snapshot.key if (part := part_in(slot.own)) else ()
        )

    def move(self, slot: Slot, index: int) -> None:
        """Gives a slot this number, in a pod without ranks. What the other holds is then void."""
        if self.slots[index] is not slot:
            for fd in (*self.slots[index].own, *(fd for one in self.slots for fd in one.copy)):
                write_stamp(fd, None)
            self.slots.reverse()

    def files_for(self, local_rank: int) -> list[int]:
        """What a rank is given: its step, and then its own file and the shared one of each slot."""
        pairs = ((slot.own[local_rank], slot.shared) for slot in self.slots)
        return [self._steps[local_rank], *(fd for pair in pairs for fd in pair)]

    def forget_steps(self) -> None:
        for fd in self._steps:
            os.pwrite(fd, _STEP.pack(-1), 0)

    def release(self) -> None:
        """Drops the snapshots. Their memory is free once the ranks have closed the files too."""
        former, self.slots = self.slots, [Slot(len(self._steps)) for _ in SLOTS]
        for fd in (fd for slot in former for fd in slot.files):
            os.close(fd)
