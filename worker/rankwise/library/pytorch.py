"""`rankwise.init()`: the local rank picks the device, and the global rank joins the group."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rankwise.errors import SetupError
from rankwise.library import agreement
from rankwise.library.ownership import Ownership
from rankwise.library.quiet import silence_print
from rankwise.library.topology import (
    Topology,
    is_shown_one_gpu,
    read_topology,
    rendezvous_address,
    whole_number,
)
from rankwise.startup import GPUS
from rankwise.text import count

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Context:
    """What `init` returns: this rank's position in the job, and its devices."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    devices: tuple[torch.device, ...]  # all that this process owns

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def wrap(self, model: torch.nn.Module, **options: Any) -> torch.nn.Module:
        """Moves the model to its device, then wraps it in DDP, DataParallel or nothing.

        `options` go to DDP, as in `find_unused_parameters=True`.
        """
        from torch.nn.parallel import DataParallel, DistributedDataParallel

        if isinstance(model, DataParallel | DistributedDataParallel):
            raise SetupError(f"the model is in {type(model).__name__} already; pass its .module")
        gpus = [device.index for device in self.devices if device.type == "cuda"]
        if self.world_size > 1 and len(gpus) > 1:
            raise SetupError(
                f"this rank is alone on a node with {len(gpus)} GPUs, and DDP would use only one; "
                f"start a rank for each GPU (procsPerNode: {len(gpus)}), or place the model on "
                "ctx.devices yourself"
            )
        # First, because DataParallel over several GPUs leaves a model where it finds it.
        model = model.to(self.device)
        if self.world_size > 1:
            return DistributedDataParallel(model, device_ids=gpus or None, **options)
        return DataParallel(model, device_ids=gpus) if len(gpus) > 1 else model


def init(
    backend: str | None = None, timeout: timedelta | float | None = None, quiet: bool = False
) -> Context:
    """Binds this rank's device and joins the process group. Every rank calls it; twice is safe.

    `backend` defaults to NCCL on a GPU and Gloo otherwise. `timeout`, for collectives, is a
    timedelta or seconds. `quiet` silences `print` on every rank but global rank 0.
    """
    import torch
    import torch.distributed as dist

    group = Topology(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None
    topology = read_topology(os.environ, group)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    ownership, devices = topology.ownership(gpus), _bind_devices(topology, gpus)
    for name, value in ownership.pjrt_variables().items():
        os.environ.setdefault(name, value)
    p2p_problem = agreement.check_peer_to_peer() if gpus and not torch.version.hip else None
    if not group:
        _join_group(topology, ownership, backend or ("nccl" if gpus else "gloo"), timeout)
        if gpus and ownership.has_peers:
            _agree_with_peers(topology, p2p_problem, gpus)
    if quiet:
        silence_print(topology.rank != 0)
    return Context(
        topology.rank,
        ownership.local_rank,
        topology.world_size,
        ownership.local_world_size,
        devices,
    )


def _bind_devices(topology: Topology, gpus: int) -> tuple[torch.device, ...]:
    """Makes this rank's first GPU the current one, and returns all the devices that it owns."""
    import torch

    if not gpus:
        if whole_number(os.environ, GPUS):
            message = f"this node has GPUs, but PyTorch {torch.__version__} cannot use them"
            warnings.warn(f"{message}, so it trains on the CPU", stacklevel=3)
        return (torch.device("cpu"),)
    indices = topology.own_gpus(gpus, os.environ)
    torch.cuda.set_device(indices[0])
    return tuple(torch.device("cuda", index) for index in indices)


def _join_group(
    topology: Topology, ownership: Ownership, backend: str, timeout: timedelta | float | None
) -> None:
    import torch.distributed as dist

    options: dict[str, Any] = {}
    if timeout is not None:
        options["timeout"] = timeout if isinstance(timeout, timedelta) else timedelta(0, timeout)
    if not ownership.has_peers:
        options["store"] = dist.HashStore()  # collectives work, with no port
    elif address := rendezvous_address(
        topology, os.environ
    ):  # if not, PyTorch names what is missing
        os.environ.update(MASTER_ADDR=address[0], MASTER_PORT=str(address[1]))
    # No device_id: it makes NCCL start eagerly, which serialises sends and receives.
    dist.init_process_group(backend, rank=topology.rank, world_size=topology.world_size, **options)


def _agree_with_peers(topology: Topology, p2p_problem: str | None, gpus: int) -> None:
    """Checks that no two ranks share a GPU, agrees on peer-to-peer, and warns of idle GPUs."""
    import torch
    import torch.distributed as dist

    if dist.is_initialized() and dist.get_backend() != "mpi":
        store = dist.PrefixStore("rankwise", dist.distributed_c10d._get_default_store())
        if gpus == 1 and is_shown_one_gpu(os.environ):
            uuid = getattr(torch.cuda.get_device_properties(0), "uuid", None)  # from PyTorch 2.5
            agreement.claim_gpu(store, uuid, topology.ownership(gpus).local_rank)
        agreement.count_local_ranks(store, added=1)
        agreement.agree_on_peer_to_peer(
            store, p2p_problem, topology.world_size
        )  # which waits for every rank
        if (
            not topology.local_world_size
            and (ranks := agreement.count_local_ranks(store, 0)) < gpus
        ):
            warnings.warn(
                f"this machine has {gpus} GPUs and {count(ranks, 'rank')}, so some GPUs are idle; "
                "start a rank for each, or set LOCAL_WORLD_SIZE if that is meant",
                stacklevel=3,
            )
