"""A rank's view of one slot of its agent's memory: where each tensor goes, and reading it back.

The rank's own file has a stamp, then the tensors that are not replicated, and then a description of
the state. The node's shared file has only the replicated tensors.
"""

from __future__ import annotations

import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rankwise.protocol import codec
from rankwise.protocol.sessions import Place, Size
from rankwise.protocol.snapshots import Copy
from rankwise.protocol.stamps import STAMP_BYTES, Stamp, read_stamp, write_stamp
from rankwise.resume.contents import Contents, TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

_ALIGNMENT = 64
_LENGTH = struct.Struct("q")


@dataclass(frozen=True)
class _Table:
    infos: tuple[TensorInfo, ...]


class Layout:
    """Where each tensor of a state is in a slot. It follows from the tensors' sizes alone."""

    def __init__(self, infos: Sequence[TensorInfo]) -> None:
        self.infos, self.offsets = list(infos), []
        ends = {False: STAMP_BYTES, True: 0}
        for info in infos:
            self.offsets.append(ends[info.is_replicated])
            ends[info.is_replicated] += -(-info.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.size = Size(own=ends[False], shared=ends[True])
        self.table = codec.dumps(_Table(tuple(infos))).encode()
        shapes = repr([(info.dtype, info.shape) for info in infos if info.is_replicated])
        self.digest = f"{zlib.crc32(shapes.encode()):08x}" if self.size.shared else ""

    def is_copied_by(self, index: int, place: Place) -> bool:
        """A node's ranks each copy about the same share of the replicated tensors."""
        if not self.infos[index].is_replicated:
            return True
        procs = place.position.procs_per_node
        return self.offsets[index] * procs // self.size.shared == place.local_rank


class SlotFiles:
    """The two files of one slot."""

    def __init__(self, own: int, shared: int) -> None:
        self._own, self._shared = own, shared
        # A script may train any number of times, and only the collector knows when no thread of an
        # earlier call uses its files any more.
        self._close = weakref.finalize(self, _close_all, own, shared)
        self._close.atexit = False
        self.buffers: dict[bool, Tensor] = {}  # by whether it is the shared one
        self._targets: tuple[Layout, dict[int, Tensor]] | None = None

    def allocate(self, size: Size) -> None:
        """Makes room, and maps every page, which takes far longer than a copy. Files only grow."""
        import torch

        flags, buffers = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0), {}
        for is_shared, fd, length in (
            (False, self._own, size.own),
            (True, self._shared, size.shared),
        ):
            if length:
                _grow(fd, length)
                buffers[is_shared] = torch.frombuffer(
                    mmap.mmap(fd, length, flags), dtype=torch.uint8
                )
        self.buffers, self._targets = buffers, None

    def targets(self, layout: Layout, place: Place) -> dict[int, Tensor]:
        """The slot's tensors that this rank is to fill, by their index."""
        if not self._targets or self._targets[0] is not layout:
            views = {}
            for index, (info, offset) in enumerate(zip(layout.infos, layout.offsets, strict=True)):
                if info.nbytes and layout.is_copied_by(index, place):
                    raw = self.buffers[info.is_replicated][offset : offset + info.nbytes]
                    views[index] = raw.view(info.torch_dtype).view(info.shape)
            self._targets = layout, views
        return self._targets[1]

    def erase(self) -> None:
        write_stamp(self._own, None)

    def seal(self, part: Copy, layout: Layout, skeleton: bytes) -> None:
        """Makes the slot valid, once the tensors are in it."""
        description = _LENGTH.pack(len(layout.table)) + layout.table + skeleton
        if os.pwrite(self._own, description, layout.size.own) < len(description):
            raise MemoryError("there is no memory for the snapshot")
        write_stamp(self._own, Stamp(part, layout.size.own, len(description)))

    def read(self) -> Contents:
        """The snapshot in this slot. Its tensors change if the slot is written to."""
        if not (stamp := read_stamp(self._own)):
            raise ValueError("the snapshot is no longer in memory")
        layout, skeleton = parse_description(os.pread(self._own, stamp.length, stamp.offset))
        tensors = _views(self._own, layout, is_shared=False) | self.read_shared(layout)
        return Contents(skeleton, layout.infos, [tensors[index] for index in sorted(tensors)])

    def read_shared(self, layout: Layout) -> dict[int, Tensor]:
        """The replicated tensors, by their index."""
        return _views(self._shared, layout, is_shared=True)

    def close(self) -> None:
        self.buffers, self._targets = {}, None
        self._close()


def parse_description(description: bytes) -> tuple[Layout, bytes]:
    """The layout and the skeleton that `SlotFiles.seal` has written."""
    end = _LENGTH.size + _LENGTH.unpack_from(description)[0]
    return Layout(codec.loads(_Table, description[_LENGTH.size : end]).infos), description[end:]


def _views(fd: int, layout: Layout, is_shared: bool) -> dict[int, Tensor]:
    """The tensors in one file. Each has its own storage, or `torch.save` would write the file."""
    import torch

    length = layout.size.shared if is_shared else layout.size.own
    memory, views = mmap.mmap(fd, length) if length else None, {}
    for index, (info, offset) in enumerate(zip(layout.infos, layout.offsets, strict=True)):
        if info.is_replicated == is_shared and info.nbytes:
            count = info.nbytes // info.torch_dtype.itemsize
            flat = torch.frombuffer(memory, dtype=info.torch_dtype, count=count, offset=offset)
            views[index] = flat.view(info.shape)
        elif info.is_replicated == is_shared:
            views[index] = torch.empty(info.shape, dtype=info.torch_dtype, device="cpu")
    return views


def _close_all(*files: int) -> None:
    for fd in files:
        os.close(fd)


def _grow(fd: int, length: int) -> None:
    """Allocating now makes a lack of memory an error, and not a SIGBUS in the middle of a copy."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, length)
    elif os.fstat(fd).st_size < length:
        os.ftruncate(fd, length)
