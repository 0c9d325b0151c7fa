"""Reads a rank's state from a snapshot whose parts are in other pods, or of another size.

A rank takes the state of one former rank, and puts each of its shards together from the former
shards that overlap it. It reads only those bytes, through its agent, so this takes no more memory
than the state itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rankwise.errors import StateMismatchError
from rankwise.protocol import codec
from rankwise.protocol.stamps import STAMP_BYTES, Stamp
from rankwise.resume import shards
from rankwise.resume.contents import TensorInfo, unpack
from rankwise.resume.formats import to_device
from rankwise.resume.shards import Box, Meshes, Sharding
from rankwise.resume.slots import SlotFiles, parse_description
from rankwise.resume.tensor_paths import TensorPath, find_paths

if TYPE_CHECKING:
    from torch import Tensor

# Returns bytes of a former rank's file. It takes that rank, the offset and the length.
Read = Callable[[int, int, int], bytearray]


class _FormerRank:
    """One rank's file in the snapshot."""

    def __init__(self, rank: int, read: Read) -> None:
        self._read = functools.partial(read, rank)
        stamp = codec.loads(Stamp, bytes(self._read(0, STAMP_BYTES)).rstrip(b"\0"))
        self.layout, self.skeleton = parse_description(
            bytes(self._read(stamp.offset, stamp.length))
        )

    @functools.cached_property
    def indices(self) -> dict[TensorPath, int]:
        return find_paths(self.skeleton)

    def tensor(self, index: int, rows: slice | None = None) -> Tensor:
        import torch

        info, offset = self.layout.infos[index], self.layout.offsets[index]
        shape, length = info.shape, info.nbytes
        if not length:
            return torch.empty(shape, dtype=info.torch_dtype, device="cpu")
        if rows:
            row_bytes, shape = length // shape[0], (rows.stop - rows.start, *shape[1:])
            offset, length = offset + rows.start * row_bytes, shape[0] * row_bytes
        return torch.frombuffer(self._read(offset, length), dtype=info.torch_dtype).view(shape)


class Resharder:
    """`origin` names the snapshot in errors, and `world_size` ranks have taken it."""

    def __init__(self, read: Read, world_size: int, origin: str) -> None:
        self._former = functools.cache(lambda rank: _FormerRank(rank, read))
        self._world_size, self._origin = world_size, origin

    def state(self, rank: int, slot: SlotFiles, meshes: Meshes, world_size: int) -> Any:
        """The former `rank`'s state, with today's shards. `slot` has the replicated tensors."""
        former = self._former(rank)
        replicated = slot.read_shared(former.layout)
        paths = functools.cache(lambda: {index: path for path, index in former.indices.items()})

        def tensor_at(index: int) -> Tensor:
            info = former.layout.infos[index]
            if info.is_replicated:
                return to_device(replicated[index], info, meshes, copy=True)
            if sharding := info.sharding:
                shards.require_all_ranks(sharding, self._world_size, world_size, self._origin)
                if (box := meshes.box(sharding)) != (info.shape, sharding.offset):
                    shard = self._put_together(paths()[index], info, box, rank)
                    return to_device(shard, info, meshes, copy=False)
            return to_device(former.tensor(index), info, meshes, copy=True)

        return unpack(former.skeleton, tensor_at)

    def _put_together(self, path: TensorPath, info: TensorInfo, box: Box, near: int) -> Tensor:
        import torch

        assert info.sharding
        result = torch.empty(box[0], dtype=info.torch_dtype, device="cpu")
        missing, seen = result.numel(), set()
        for rank in _outwards(_likely_holder(info.sharding, box, near), self._world_size):
            if not missing:
                break
            former = self._former(rank)
            index = former.indices.get(path, -1)
            if index < 0 or not (its := former.layout.infos[index]).sharding:
                continue
            its_box = its.shape, its.sharding.offset
            if its_box not in seen and (common := shards.overlap(box, its_box)):
                inside, (rows, *others) = common
                result[inside] = former.tensor(index, rows)[(slice(None), *others)]
                missing -= result[inside].numel()
                seen.add(its_box)
        if missing:
            raise StateMismatchError(f"{self._origin} lacks a part of a tensor that a rank needs")
        return result


def _likely_holder(sharding: Sharding, box: Box, otherwise: int) -> int:
    """The former rank that has the start of the box, if the mesh's last dimension tells."""
    dim, ranks = sharding.splits[-1].dim, sharding.mesh_shape[-1]
    if dim is None or not sharding.shape[dim]:
        return otherwise
    position = box[1][dim] // math.ceil(sharding.shape[dim] / ranks)
    return otherwise - otherwise % ranks + min(position, ranks - 1)


def _outwards(first: int, count: int) -> Iterator[int]:
    """All ranks, from `first` on and then those before it, so that few have to be asked."""
    return ((first + step) % count for step in range(count))
