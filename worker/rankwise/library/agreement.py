"""What ranks have to settle among themselves before NCCL starts, at their first collective."""

from __future__ import annotations

import functools
import os
import socket
from typing import TYPE_CHECKING

from rankwise.console import log
from rankwise.errors import SetupError
from rankwise.machine import nccl
from rankwise.machine.gpus import take_inventory
from rankwise.startup import ATTEMPT

if TYPE_CHECKING:
    from torch.distributed import Store


def check_peer_to_peer() -> str | None:
    """Turns peer-to-peer off if this machine's GPUs need that, and returns the reason.

    Under Rankwise's agent it does nothing, since the agent has done this already.
    """
    problem = None if ATTEMPT in os.environ else _p2p_problem()
    if problem:
        _disable_p2p(problem)
    return problem


def agree_on_peer_to_peer(store: Store, problem: str | None, world_size: int) -> None:
    """Turns peer-to-peer off on every rank if any machine needs that. It waits for all ranks.

    NCCL requires that all ranks agree on the transport.
    """
    if ATTEMPT in os.environ:
        return
    if problem:
        store.set("flaw", problem)
    # torchrun's store outlives a restart, so the count may not start from 0.
    if store.add("arrived", 1) >= world_size:
        store.set("complete", "yes")
    store.wait(["complete"])
    if theirs := store.compare_set("flaw", "", ""):
        _disable_p2p(f"a machine with {theirs.decode()}")


def count_local_ranks(store: Store, added: int) -> int:
    """Adds to this machine's count of ranks in the store, and returns the total."""
    return store.add(f"machine/{socket.gethostname()}", added)


def claim_gpu(store: Store, uuid: object, local_rank: int) -> None:
    """Raises if another rank has claimed the same GPU.

    A rank that sees one GPU cannot otherwise tell whether each rank was given its own.
    """
    holder = int(store.compare_set(f"gpu/{uuid}", "", str(local_rank))) if uuid else local_rank
    if holder != local_rank:
        raise SetupError(
            f"local ranks {holder} and {local_rank} both see only 1 GPU, and it is the same one; "
            "start one rank for each GPU, or list more in CUDA_VISIBLE_DEVICES"
        )


@functools.cache
def _p2p_problem() -> str | None:
    return nccl.broken_peer_to_peer(take_inventory(os.environ).gpus or ())


def _disable_p2p(problem: str) -> None:
    if settings := nccl.without_peer_to_peer(os.environ):
        os.environ.update(settings)
        log(nccl.explain(settings, problem))
