"""`rankwise.init()`: the local rank picks the device, and the global rank joins the group."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rankwise.library.quiet import silence_print
from rankwise.library.topology import SetupError, Topology, read_topology
from rankwise.text import count

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Context:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def wrap(self, model: torch.nn.Module, **options: Any) -> torch.nn.Module:
        """Moves the model to this rank's device and, among several ranks, wraps it in DDP."""
        from torch.nn.parallel import DistributedDataParallel

        model = model.to(self.device)
        if self.world_size == 1:
            return model
        device_ids = [self.device.index] if self.device.type == "cuda" else None
        return DistributedDataParallel(model, device_ids=device_ids, **options)


def init(
    backend: str | None = None, timeout: timedelta | float | None = None, quiet: bool = False
) -> Context:
    """Binds this rank's device and joins the process group. Every rank calls it; twice is safe.

    `backend` defaults to NCCL on a GPU and Gloo otherwise. `timeout`, for collectives, is a
    timedelta or seconds. `quiet` silences `print` on every rank but global rank 0.
    """
    import torch.distributed as dist

    topology = read_topology(os.environ)
    device = _bind_device(topology)
    if not dist.is_initialized():
        _join_group(topology, backend or ("nccl" if device.type == "cuda" else "gloo"), timeout)
    if quiet:
        silence_print(topology.rank != 0)
    return Context(
        topology.rank, topology.local_rank, topology.world_size, topology.local_world_size, device
    )


def _bind_device(topology: Topology) -> torch.device:
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if topology.local_rank >= visible:
        raise SetupError(
            f"the local rank is {topology.local_rank}, but this process sees "
            f"{count(visible, 'GPU')}; set LOCAL_RANK, and start at most one rank for each GPU"
        )
    torch.cuda.set_device(topology.local_rank)
    return torch.device("cuda", topology.local_rank)


def _join_group(topology: Topology, backend: str, timeout: timedelta | float | None) -> None:
    import torch.distributed as dist

    options: dict[str, Any] = {}
    if timeout is not None:
        options["timeout"] = timeout if isinstance(timeout, timedelta) else timedelta(0, timeout)
    if topology.world_size == 1:
        options["store"] = dist.HashStore()  # collectives work, with no port and no coordinator
    dist.init_process_group(backend, rank=topology.rank, world_size=topology.world_size, **options)
