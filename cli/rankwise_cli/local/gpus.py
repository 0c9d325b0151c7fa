"""Splits this machine's GPUs among a job's nodes and spares."""

import re
from collections.abc import Mapping

from rankwise.machine.gpus import take_inventory, visible
from rankwise.text import count
from rankwise_cli.errors import InputError
from rankwise_cli.output import say
from rankwise_operator.api.spec import Spec

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def share_gpus(spec: Spec, env: Mapping[str, str]) -> list[dict[str, str]]:
    """The variables that show each pod only its own GPUs, as on a cluster."""
    each, available = spec.gpus_per_node, _available(env) if spec.gpus_per_node else []
    if each and not available:
        say(f"this machine has no GPU, so the same {count(spec.world_size, 'rank')} run on CPU")
    elif len(available) < spec.pods * each:
        needed = count(spec.pods * each, "GPU") + (", with its spares," if spec.spare_nodes else "")
        raise InputError(
            f"spec.gpusPerNode: the job needs {needed} and this machine "
            f"has {len(available)}; ask for fewer, or set {_VISIBLE}= to run on CPU"
        )
    if any(variable.name == _VISIBLE for variable in spec.env):
        say(f"env {_VISIBLE} is not used here; set it in your own environment to choose GPUs")
    # The indices are nvidia-smi's. UUIDs would need no order, but some libraries choke on them.
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if available and _VISIBLE not in env else {}
    shares = (available[node * each : (node + 1) * each] for node in range(spec.pods))
    return [{_VISIBLE: ",".join(share), **order} for share in shares]


def _available(env: Mapping[str, str]) -> list[str]:
    """The GPUs to share, as entries of CUDA_VISIBLE_DEVICES: the user's own, if that is set."""
    inventory, chosen = take_inventory(env), env.get(_VISIBLE)
    if chosen is None:
        if inventory.gpus is None:
            trouble = inventory.error_text or "there is none"
            say(f"cannot ask nvidia-smi ({trouble}); if there are GPUs, list them in {_VISIBLE}")
        return [str(gpu.index) for gpu in inventory.gpus or ()]
    entries = [entry.strip() for entry in chosen.split(",")]
    if not inventory.is_countable:  # such as AMD's, or MIG slices
        return [entry for entry in entries if re.match(r"\d|GPU-|MIG-", entry)]
    return entries[: len(visible(inventory.gpus or (), env))]
