"""Which GPUs a pod has asked for."""

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.pod import TRAINER

_NVIDIA = "nvidia.com/gpu"
_VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def hide_ungranted_gpus(pod_spec: Manifest) -> None:
    """Hides the machine's GPUs from the containers that have asked for none, in place.

    CUDA images set NVIDIA_VISIBLE_DEVICES=all, which would show them other jobs' GPUs.
    """
    containers = [*pod_spec["containers"], *pod_spec.get("initContainers", [])]
    granted = {container["name"] for container in containers if _may_have_gpus(container)}
    if TRAINER in granted:
        return  # a sidecar for the network fabric may need to see the trainer's GPUs
    for container in containers:
        env = container.get("env", [])
        if container["name"] not in granted and all(
            variable["name"] != _VISIBLE for variable in env
        ):
            container["env"] = [{"name": _VISIBLE, "value": "void"}, *env]


def _may_have_gpus(container: Manifest) -> bool:
    """Whether it asks for any vendor's GPU, a share of one, a MIG slice, or any resource claim."""
    resources = container.get("resources", {})
    amounts = resources.get("requests", {}) | resources.get("limits", {})
    wanted = [name.lower() for name, amount in amounts.items() if str(amount) != "0"]
    return "claims" in resources or any("gpu" in name or "nvidia.com/" in name for name in wanted)


def whole_nvidia_gpus(container: Manifest) -> int:
    """How many GPUs the agent should expect `nvidia-smi` to find in this container."""
    limit = str(container.get("resources", {}).get("limits", {}).get(_NVIDIA, 0))
    return int(limit) if limit.isdecimal() else 0
