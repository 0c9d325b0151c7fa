"""Checks a node's GPUs and limits before any rank starts.

Only a problem that is certain stops the job. Anything doubtful is a warning.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rankwise.machine import nccl
from rankwise.machine.gpus import Gpu, Inventory, take_inventory, visible
from rankwise.machine.limits import Limits, read_limits
from rankwise.protocol.messages import Hardware
from rankwise.protocol.verdict import Cause
from rankwise.text import count

GIB = 2**30


@dataclass(frozen=True)
class Finding:
    """One problem with a node. With a cause it stops the node, and without one it is a warning."""

    message: str
    cause: Cause | None = None


@dataclass(frozen=True)
class Inspection:
    """What the preflight read on this node, and the environment in which it read that."""

    inventory: Inventory
    limits: Limits
    env: Mapping[str, str]

    @property
    def gpus(self) -> list[Gpu] | None:
        """The GPUs that ranks will see, or None if that is unknown."""
        return visible(self.inventory.gpus or (), self.env) if self.inventory.is_countable else None

    def hardware(self) -> Hardware:
        """The summary that the agent sends to the coordinator."""
        installed = self.inventory.gpus or ()
        return Hardware(
            gpus=None if self.gpus is None else tuple(map(str, self.gpus)),
            driver=installed[0].driver if installed else None,
            p2p_limitation=nccl.broken_peer_to_peer(installed),
        )

    def findings(self, ranks: int, granted: int) -> list[Finding]:
        """The node's problems, a fatal one first. `granted` is the pod's number of NVIDIA GPUs."""
        fatal = self._missing_gpu(ranks, granted) or self._too_many_ranks(ranks)
        return [*filter(None, [fatal]), *map(Finding, self._warnings(ranks, granted))]

    def _missing_gpu(self, ranks: int, granted: int) -> Finding | None:
        inventory = self.inventory
        # With time-slicing, several granted GPUs may be one and the same.
        named = set(self.env.get("NVIDIA_VISIBLE_DEVICES", "all").split(","))
        is_listed = all(re.match(r"\d+$|GPU-", name) for name in named)
        granted = min(granted, len(named)) if is_listed else granted
        if not inventory.is_countable or (found := len(inventory.gpus or ())) >= granted:
            return None
        message = f"was granted {count(granted, 'GPU')}, but nvidia-smi finds {found}"
        if not is_listed and named != {"all"} and found >= ranks and not inventory.error_text:
            return Finding(f"{message}, which is right only if they are time slices")
        return Finding(": ".join(filter(None, [message, inventory.error_text])), Cause.GPU_FAULT)

    def _too_many_ranks(self, ranks: int) -> Finding | None:
        gpus, chosen = self.gpus, self.env.get("CUDA_VISIBLE_DEVICES")
        if gpus and len(gpus) < ranks:
            return Finding(
                f"sees {count(len(gpus), 'GPU')} but the job starts {ranks} ranks there; set "
                f"procsPerNode to {len(gpus)}, ask for more GPUs, or hide them to run on CPU",
                Cause.SETUP,
            )
        # Empty, -1 and any other word are ways to ask for the CPU.
        installed, names_one = self.inventory.gpus, re.match(r"\d|GPU-", chosen or "")
        if gpus == [] and installed and names_one:
            return Finding(
                f"sees 0 of its {count(len(installed), 'GPU')} for {count(ranks, 'rank')}, "
                f"because CUDA_VISIBLE_DEVICES is {chosen!r}; name each once, numbered from 0",
                Cause.SETUP,
            )
        return None

    def _warnings(self, ranks: int, granted: int) -> Iterator[str]:
        inventory, limits = self.inventory, self.limits
        if inventory.error_text and (granted or inventory.gpus != ()):
            yield f"nvidia-smi is not well, so the GPUs may not be: {inventory.error_text}"
        elif granted and inventory.gpus is None:
            yield f"has no nvidia-smi, so its {count(granted, 'GPU')} cannot be checked"
        if 1 < ranks < (gpus := len(self.gpus or ())):
            yield f"sees {gpus} GPUs but starts {ranks} ranks, so the rest are the script's to use"
        for gpu in self.gpus or ():
            if gpu.memory_errors:
                errors = count(gpu.memory_errors, "uncorrected memory error")
                yield f"GPU {gpu.index} ({gpu}) has had {errors}; have it reset or replaced"
        if limits.shared_memory is not None and limits.shared_memory < GIB:
            yield (
                f"/dev/shm holds {limits.shared_memory >> 20} MiB, and NCCL and DataLoader workers "
                "want 1 GiB or more; enlarge it, or the memory limit that caps it"
            )
        if limits.has_rdma and limits.locked_memory is not None and limits.locked_memory < GIB:
            yield (
                f"has RDMA devices but may lock only {limits.locked_memory >> 10} KiB of memory; "
                "add the capability IPC_LOCK, or raise `ulimit -l` to unlimited"
            )


def inspect(env: Mapping[str, str]) -> Inspection:
    """Runs nvidia-smi and reads the container's limits. This can block for several seconds."""
    return Inspection(take_inventory(env), read_limits(), env)
