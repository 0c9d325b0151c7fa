"""`rankwise.init_jax()`: gives JAX this rank's devices and its peers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from rankwise.errors import SetupError
from rankwise.library import agreement
from rankwise.library.quiet import silence_print
from rankwise.library.topology import (
    Topology,
    is_shown_one_gpu,
    read_topology,
    rendezvous_address,
    whole_number,
)
from rankwise.machine.gpus import take_inventory, visible
from rankwise.startup import ATTEMPT, GPUS


@dataclass(frozen=True)
class JaxContext:
    """What `init_jax` returns: this rank's position in the job, and its devices."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int

    @property
    def devices(self) -> tuple[Any, ...]:
        """The devices that this process owns. Asking starts JAX's backend, fixing its settings."""
        import jax

        return tuple(jax.local_devices())

    @property
    def device(self) -> Any:
        return self.devices[0]

    @property
    def is_main(self) -> bool:
        return self.rank == 0


def init_jax(timeout: timedelta | float | None = None, quiet: bool = False) -> JaxContext:
    """Gives JAX this rank's devices and peers. Every rank calls it, before any other use of JAX.

    `timeout` is how long to wait for the peers, as a timedelta or seconds. Twice is safe.
    """
    import jax

    topology = read_topology(os.environ)
    ownership = topology.ownership()
    agreement.check_peer_to_peer()
    if ownership.has_peers and not jax.distributed.is_initialized():
        options: dict[str, Any] = {}
        if timeout is not None:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            options["initialization_timeout"] = int(seconds)
        if ownership.is_restricted and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            gpus = _count_gpus(os.environ) or ownership.local_world_size
            options["local_device_ids"] = list(topology.own_gpus(gpus, os.environ))
        jax.distributed.initialize(
            coordinator_address=coordinator_address(topology, os.environ),
            num_processes=topology.world_size,
            process_id=topology.rank,
            cluster_detection_method="deactivate",  # detection calls cloud metadata services
            **options,
        )
    if quiet:
        silence_print(topology.rank != 0)
    return JaxContext(
        topology.rank, ownership.local_rank, topology.world_size, ownership.local_world_size
    )


def coordinator_address(topology: Topology, env: Mapping[str, str]) -> str:
    """The host and port of JAX's coordination service, which rank 0 runs."""
    if address := env.get("JAX_COORDINATOR_ADDRESS"):
        return address
    if not (rendezvous := rendezvous_address(topology, env)):
        raise SetupError("MASTER_ADDR is not set; set it to the address of rank 0's machine")
    host, port = rendezvous
    # PyTorch's store has the master port itself, under torchrun even before the ranks start.
    port = whole_number(env, "XLA_COORDINATOR_PORT") or port + 1
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _count_gpus(env: Mapping[str, str]) -> int | None:
    """Counts the visible GPUs without JAX, which cannot be asked before it is initialised."""
    if is_shown_one_gpu(env):
        return 1
    if ATTEMPT in env:
        return whole_number(env, GPUS)
    inventory = take_inventory(env)
    return len(visible(inventory.gpus or (), env)) if inventory.is_countable else None
