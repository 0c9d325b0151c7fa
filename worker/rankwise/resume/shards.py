"""Describes a DTensor's shard without its process groups, and rebuilds one in a later attempt."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankwise.errors import StateMismatchError

if TYPE_CHECKING:
    from torch import Tensor

# A part of a tensor: its shape, and its offset in each dimension.
Box = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Split:
    """How a tensor is placed along one dimension of its mesh."""

    dim: int | None = None  # None if it is replicated
    factor: int | None = None  # for FSDP over tensor parallelism, which shards a shard


@dataclass(frozen=True)
class Sharding:
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]  # of this shard
    splits: tuple[Split, ...]
    mesh_shape: tuple[int, ...]
    mesh_names: tuple[str, ...]
    first_rank: int  # of the mesh
    is_first_copy: bool  # no lower rank has the same shard


def describe(spec: Any) -> Sharding:
    """`spec` is a DTensor's."""
    mesh, splits = spec.mesh, []
    for placement in spec.placements:
        if placement.is_partial():
            raise TypeError("a DTensor is partial, so no rank has its values; redistribute it")
        splits.append(
            Split(getattr(placement, "dim", None), getattr(placement, "split_factor", None))
        )
    position = zip(splits, mesh.get_coordinate(), strict=True)
    return Sharding(
        tuple(spec.shape),
        _local_box(spec.shape, mesh, spec.placements)[1],
        tuple(splits),
        tuple(mesh.shape),
        tuple(mesh.mesh_dim_names or ()),
        min(mesh.mesh.flatten().tolist()),
        all(split.dim is not None or index == 0 for split, index in position),
    )


def overlap(box: Box, other: Box) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Where their common part is in each of the two, or None if they have none."""
    in_box, in_other = [], []
    for size, start, its_size, its_start in zip(*box, *other, strict=True):
        low, high = max(start, its_start), min(start + size, its_start + its_size)
        if low >= high:
            return None
        in_box.append(slice(low - start, high - start))
        in_other.append(slice(low - its_start, high - its_start))
    return tuple(in_box), tuple(in_other)


def require_all_ranks(sharding: Sharding, then: int, now: int, origin: str) -> None:
    """`then` and `now` are numbers of ranks. Another mesh's tensors may have the same names."""
    if now != then != math.prod(sharding.mesh_shape):
        raise StateMismatchError(
            f"{origin} has tensors that were sharded over only some of its {then} ranks, as in a "
            f"pipeline, so it cannot be loaded into {now}"
        )


def shard_like(value: Any, live: Any) -> Any:
    """This rank's shard of a whole tensor, if `live` is a DTensor. Any other value stays as it is.

    A script may shard its model only if it has several ranks.
    """
    import torch

    is_whole = type(value) in (torch.Tensor, torch.nn.Parameter)
    if type(live).__name__ != "DTensor" or not is_whole or value.shape != live.shape:
        return value
    mesh, placements = live.device_mesh, live.placements
    shape, offset = _local_box(live.shape, mesh, placements)
    part = value[tuple(slice(at, at + size) for size, at in zip(shape, offset, strict=True))]
    local = part.to(live.device, copy=True).contiguous()
    options = {"run_check": False, "shape": live.shape, "stride": live.stride()}
    return type(live).from_local(local, mesh, placements, **options)


class Meshes:
    """The device meshes that the script's objects use now."""

    def __init__(self, objects: Iterable[Any]) -> None:
        import torch

        tensors: list[Any] = []
        for one in objects:
            if isinstance(one, torch.nn.Module):
                tensors += [*one.parameters(), *one.buffers()]
            elif isinstance(one, torch.optim.Optimizer):
                tensors += [
                    parameter for group in one.param_groups for parameter in group["params"]
                ]
            elif isinstance(one, torch.Tensor):
                tensors.append(one)
        meshes = (getattr(tensor, "device_mesh", None) for tensor in tensors)
        self._meshes = list({id(mesh): mesh for mesh in meshes if mesh is not None}.values())

    def box(self, sharding: Sharding) -> Box:
        """The part that this rank needs now. Without a mesh, as on one rank, that is all of it."""
        if (mesh := self._find(sharding)) is None:
            return sharding.shape, (0,) * len(sharding.shape)
        return _local_box(sharding.shape, mesh, _placements(sharding))

    def assemble(self, local: Tensor, sharding: Sharding) -> Tensor:
        """The DTensor whose shard on this rank is `local`."""
        import torch
        from torch.distributed.tensor import DTensor

        if (mesh := self._find(sharding)) is None:
            return local
        whole = torch.empty(sharding.shape, device="meta")
        options = {"run_check": False, "shape": whole.shape, "stride": whole.stride()}
        return DTensor.from_local(local, mesh, _placements(sharding), **options)  # type: ignore[arg-type]

    def _find(self, sharding: Sharding) -> Any:
        if not self._meshes:
            return None
        alike = [
            mesh
            for mesh in self._meshes
            if (mesh.ndim, tuple(mesh.mesh_dim_names or ()))
            == (len(sharding.splits), sharding.mesh_names)
        ]
        if not alike:
            raise StateMismatchError(
                f"the state was sharded over a mesh of shape {list(sharding.mesh_shape)} with the "
                f"names {list(sharding.mesh_names)}, and this script has no mesh like it"
            )
        return next((mesh for mesh in alike if tuple(mesh.shape) == sharding.mesh_shape), alike[0])


def _placements(sharding: Sharding) -> list[Any]:
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    def placement(split: Split) -> Any:
        if split.dim is None:
            return Replicate()
        if split.factor is None:
            return Shard(split.dim)
        return _StridedShard(split.dim, split_factor=split.factor)

    return list(map(placement, sharding.splits))


def _local_box(shape: Any, mesh: Any, placements: Any) -> Box:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    local_shape, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(local_shape), tuple(offset)
