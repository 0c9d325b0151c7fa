"""Finds the tensors that DDP keeps alike on all ranks, so that a node need hold them only once."""

from __future__ import annotations

import gc
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn.parallel import DistributedDataParallel

_SAMPLED_ELEMENTS = 64


def ddp_wrappers(objects: Iterable[Any]) -> list[DistributedDataParallel]:
    """The DDP wrappers over all ranks that are around, or inside, any of these models."""
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return []
    models = [one for one in objects if isinstance(one, torch.nn.Module)]
    modules = {id(module): module for model in models for module in model.modules()}
    found = [one for one in modules.values() if isinstance(one, DistributedDataParallel)]
    if models and not found:  # scripts often keep the bare model, which has no link to its wrapper
        instances = gc.get_referrers(DistributedDataParallel)
        wrappers = [one for one in instances if type(one) is DistributedDataParallel]
        found = [one for one in wrappers if any(id(part) in modules for part in one.modules())]
    return [one for one in found if one.process_group.size() == dist.get_world_size()]


class Replicas:
    """Knows which of a call's tensors are replicated, and which only an optimizer changes."""

    def __init__(self, objects: Iterable[Any]) -> None:
        import torch

        self._objects = objects = list(objects)
        self._optimizers = [one for one in objects if isinstance(one, torch.optim.Optimizer)]
        # Such optimizers let the ranks' parameters differ between steps.
        is_local = any(
            type(one).__module__.startswith("torch.distributed.") for one in self._optimizers
        )
        models = (one for one in objects if isinstance(one, torch.nn.Module))
        self._in_models = [parameter for model in models for parameter in model.parameters()]
        wrappers = [] if is_local else ddp_wrappers(objects)
        self._parameters = [one for wrapper in wrappers for one in wrapper._module_parameters]

    def replicated(self) -> set[int]:
        """The addresses of DDP's parameters and of their optimizers' state."""
        return {one.data_ptr() for one in self._with_state(self._parameters) if _is_plain(one)}

    def are_all_replicated(self) -> bool:
        """Whether DDP has every parameter of the models and the optimizers."""
        groups = (group for one in self._optimizers for group in one.param_groups)
        parameters = [*self._in_models, *(one for group in groups for one in group["params"])]
        in_ddp = {id(one) for one in self._parameters if _is_plain(one)}
        return bool(parameters) and all(id(one) in in_ddp for one in parameters)

    def loaded_in_place(self) -> set[int]:
        """The addresses of the tensors that a restore copies into, and does not replace."""
        return {one.data_ptr() for one in (*self._in_models, *self._objects) if _is_plain(one)}

    def trainable(self) -> set[int]:
        """The addresses of the parameters that have gradients."""
        groups = (group for one in self._optimizers for group in one.param_groups)
        parameters = [*self._in_models, *(one for group in groups for one in group["params"])]
        return _local_addresses(one for one in parameters if one.requires_grad)

    def steady(self) -> tuple[set[int], set[int]]:
        """The addresses of the parameters, and of all tensors that only an optimizer changes."""
        import torch

        models = (one for one in self._objects if isinstance(one, torch.nn.Module))
        parameters = [parameter for model in models for parameter in model.parameters()]
        return _local_addresses(parameters), _local_addresses(self._with_state(parameters))

    def _with_state(self, parameters: list[Any]) -> Iterator[Any]:
        yield from parameters
        for optimizer in self._optimizers:
            for parameter in parameters:
                yield from optimizer.state.get(parameter, {}).values()


def digest(tensors: Iterable[Tensor]) -> str:
    """A checksum of a few values from each tensor, to test that the ranks' really are alike."""
    import torch

    checksum = 0
    for tensor in tensors:
        sample = tensor.detach().reshape(-1)[tensor.numel() // 2 :][:_SAMPLED_ELEMENTS]
        checksum = zlib.crc32(bytes(sample.cpu().view(torch.uint8).tolist()), checksum)
    return f"{checksum:08x}"


def _local_addresses(values: Iterable[Any]) -> set[int]:
    local = (getattr(one, "_local_tensor", one) for one in values)
    return {one.data_ptr() for one in local if _is_plain(one)}


def _is_plain(value: Any) -> bool:
    import torch

    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
