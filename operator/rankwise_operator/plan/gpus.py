"""Which GPUs a pod has asked for."""

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.pod import TRAINER

_NVIDIA = "nvidia.com/gpu"
_VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def hide_ungranted_gpus(pod_spec: Manifest) -> None:
    """CUDA images set NVIDIA_VISIBLE_DEVICES=all, which shows a pod other jobs' GPUs."""
    containers = [*pod_spec["containers"], *pod_spec.get("initContainers", [])]
    granted = {container["name"] for container in containers if _may_have_gpus(container)}
    if TRAINER in granted:
        return  # a fabric's sidecar may need to see the trainer's
    for container in (it for it in containers if it["name"] not in granted):
        env = container.get("env", [])
        if all(variable["name"] != _VISIBLE for variable in env):
            container["env"] = [{"name": _VISIBLE, "value": "void"}, *env]


def _may_have_gpus(container: Manifest) -> bool:
    """Any vendor's GPU, a share of one or a MIG slice. A claim may be for anything."""
    resources = container.get("resources", {})
    amounts = resources.get("requests", {}) | resources.get("limits", {})
    wanted = [name.lower() for name, amount in amounts.items() if str(amount) != "0"]
    return "claims" in resources or any("gpu" in it or "nvidia.com/" in it for it in wanted)


def whole_nvidia_gpus(container: Manifest) -> int:
    """How many `nvidia-smi` has to find."""
    limit = str(container.get("resources", {}).get("limits", {}).get(_NVIDIA, 0))
    return int(limit) if limit.isdecimal() else 0
