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


def inspect_cards() -> str | None:
    """Turns peer-to-peer off if this machine needs that, and says why. Our agent has already."""
    flaw = None if ATTEMPT in os.environ else _flaw()
    if flaw:
        _avoid(flaw)
    return flaw


def share_flaw(store: Store, flaw: str | None, world_size: int) -> None:
    """Ranks must agree on the network, so one machine's flaw is everybody's."""
    if ATTEMPT in os.environ:
        return
    if flaw:
        store.set("flaw", flaw)
    # torchrun's store outlives a restart, so the count may not start from 0.
    if store.add("arrived", 1) >= world_size:
        store.set("complete", "yes")
    store.wait(["complete"])
    if theirs := store.compare_set("flaw", "", ""):
        _avoid(f"a machine with {theirs.decode()}")


def count_neighbours(store: Store, added: int) -> int:
    """How many ranks on this machine have added themselves."""
    return store.add(f"machine/{socket.gethostname()}", added)


def claim_gpu(store: Store, uuid: object, local_rank: int) -> None:
    """Only comparing can tell "each rank is shown its own GPU" from "all are shown the same"."""
    holder = int(store.compare_set(f"gpu/{uuid}", "", str(local_rank))) if uuid else local_rank
    if holder != local_rank:
        raise SetupError(
            f"local ranks {holder} and {local_rank} both see only 1 GPU, and it is the same one; "
            "start one rank for each GPU, or list more in CUDA_VISIBLE_DEVICES"
        )


@functools.cache
def _flaw() -> str | None:
    return nccl.broken_peer_to_peer(take_inventory(os.environ).gpus or ())


def _avoid(flaw: str) -> None:
    if settings := nccl.without_peer_to_peer(os.environ):
        os.environ.update(settings)
        log(nccl.explain(settings, flaw))
