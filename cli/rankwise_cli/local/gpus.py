"""Splits this machine's GPUs among a job's nodes."""

from collections.abc import Mapping

from rankwise.machine.gpus import take_inventory, visible
from rankwise.text import count
from rankwise_cli.messages import InputError, say
from rankwise_operator.api.spec import Spec


def share_gpus(spec: Spec, env: Mapping[str, str]) -> list[str]:
    """Each node's CUDA_VISIBLE_DEVICES. As on a cluster, a node sees only what it asked for."""
    each, available = spec.gpus_per_node, _available(env) if spec.gpus_per_node else []
    if each and not available:
        say(f"this machine has no GPU, so the same {count(spec.world_size, 'rank')} run on CPU")
    elif len(available) < spec.nodes * each:
        raise InputError(
            f"spec.gpusPerNode: the job needs {count(spec.nodes * each, 'GPU')} and this machine "
            f"has {len(available)}; ask for fewer, or set CUDA_VISIBLE_DEVICES= to run on CPU"
        )
    return [",".join(available[node * each : (node + 1) * each]) for node in range(spec.nodes)]


def _available(env: Mapping[str, str]) -> list[str]:
    """As entries of CUDA_VISIBLE_DEVICES, in the caller's own terms if it has set that."""
    inventory, chosen = take_inventory(env), env.get("CUDA_VISIBLE_DEVICES")
    if inventory.gpus is None and inventory.complaint:
        say(f"nvidia-smi is not well: {inventory.complaint}")
    if chosen is None:
        return [gpu.uuid for gpu in inventory.gpus or ()]
    entries = [entry.strip() for entry in chosen.split(",")]
    if inventory.gpus and not inventory.is_countable:
        return [entry for entry in entries if entry.startswith("MIG-")]
    return entries[: len(visible(inventory.gpus or (), env))]
