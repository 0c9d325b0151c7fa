"""Takes a state apart into its tensors and a pickle of all the rest, and puts it together again."""

from __future__ import annotations

import functools
import io
import math
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankwise.resume import shards
from rankwise.resume.shards import Sharding

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class TensorInfo:
    """Describes one tensor of a rank's state. For a DTensor, that is this rank's shard."""

    dtype: str
    shape: tuple[int, ...]
    # Where a restore puts it, without an index for the rank's current GPU. None leaves it where it
    # is read, since it will be copied into a parameter, and a model may not fit on its GPU twice.
    device: str | None
    is_replicated: bool = False  # every rank has the same
    sharding: Sharding | None = None

    @functools.cached_property
    def torch_dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize


@dataclass(frozen=True)
class Contents:
    """One rank's state. `tensors` are never copies: they are the script's own, or a slot's."""

    skeleton: bytes
    infos: Sequence[TensorInfo]
    tensors: Sequence[Tensor]

    def tree(self) -> Any:
        """The state as it was given, with each DTensor replaced by its local shard."""
        return unpack(self.skeleton, self.tensors.__getitem__)


def saved_tensor(index: int) -> Any:
    """Stands for a tensor in a skeleton. Checkpoints hold this function's name and module."""
    raise NotImplementedError("only `unpack` can load a skeleton")


def unpack(skeleton: bytes, tensor_at: Callable[[int], Any]) -> Any:
    """`tensor_at` is called once for each tensor, with its index."""
    once = functools.cache(tensor_at)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_ours = (module, name) == ("rankwise.resume.contents", "saved_tensor")
            return once if is_ours else super().find_class(module, name)

    return Unpickler(io.BytesIO(skeleton)).load()


class Packer(pickle.Pickler):
    """Packs one state. `originals` has each tensor as the state had it, for its version counter."""

    def __init__(self, replicated: Collection[int], loaded_in_place: Collection[int]) -> None:
        """Both have addresses of tensors. `replicated` are those that every rank has alike."""
        import torch

        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.originals: list[Tensor] = []
        self._replicated, self._plain = replicated, (torch.Tensor, torch.nn.Parameter)
        self._loaded_in_place, self._strided = loaded_in_place, torch.strided
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._infos: list[TensorInfo] = []
        self._tensors: list[Tensor] = []
        self._indices: dict[object, int] = {}

    def pack(self, state: Any) -> Contents:
        self.dump(state)
        return Contents(self._file.getvalue(), self._infos, self._tensors)

    def reducer_override(self, value: Any) -> Any:
        """Other kinds of tensor, such as sparse ones, are left to pickle."""
        is_sharded = type(value).__name__ == "DTensor"
        tensor = value._local_tensor if is_sharded else value
        if type(tensor) not in self._plain or tensor.layout != self._strided:
            if is_sharded:
                raise TypeError(f"a DTensor's shard is a {type(tensor).__name__}, not a tensor")
            return NotImplemented
        if tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            return NotImplemented
        address = tensor.data_ptr()
        is_replicated, spec = address in self._replicated, value._spec if is_sharded else None
        device = None if address in self._loaded_in_place and not is_sharded else tensor.device
        info = _describe(tensor.dtype, tensor.shape, device, self._gpu, is_replicated, spec)
        # Tied weights are different objects in a `state_dict`, and are held once.
        # Empty shards all have the address 0, but are parts of different tensors.
        identity = (address, id(info), tensor.stride()) if address else id(value)
        index = self._indices.setdefault(identity, len(self._tensors))
        if index == len(self._tensors):
            self._infos.append(info)
            self._tensors.append(tensor)
            self.originals.append(value)
        return saved_tensor, (index,)


@functools.lru_cache(maxsize=4096)
def _describe(
    dtype: torch.dtype,
    shape: torch.Size,
    device: torch.device | None,
    current_gpu: int | None,
    is_replicated: bool,
    spec: Any,
) -> TensorInfo:
    return TensorInfo(
        str(dtype).removeprefix("torch."),
        tuple(shape),
        (device.type if device.index == current_gpu else str(device)) if device else None,
        is_replicated and bool(shape.numel()),
        shards.describe(spec) if spec else None,
    )
