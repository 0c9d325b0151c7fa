"""Splits this machine's GPUs among a job's nodes."""

import itertools
import subprocess
from collections.abc import Mapping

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
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        installed = subprocess.check_output(query, text=True, timeout=20).split()
    except (OSError, subprocess.SubprocessError):
        return []
    if "CUDA_VISIBLE_DEVICES" not in env:
        return installed
    entries = (entry.strip() for entry in env["CUDA_VISIBLE_DEVICES"].split(","))
    return list(itertools.takewhile(lambda entry: entry and entry[0] != "-", entries))
