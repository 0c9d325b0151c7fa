"""`--restricted`: what a job needs in a namespace with the `restricted` Pod Security level."""

from rankwise_cli.errors import InputError
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.pod import TRAINER
from rankwise_operator.plan.merge import merge

# Without a number, the kubelet refuses an image whose user is root, or is given by name.
USER_ID = 1000
_POD = {
    "runAsNonRoot": True,
    "runAsUser": USER_ID,
    "runAsGroup": USER_ID,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_CONTAINER = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
# The image may not know that user. pip and Hugging Face then find no home that they can write to,
# and PyTorch's compiler no name for its cache.
_VARIABLES = {"HOME": "/tmp", "USER": "rankwise"}
_FORBIDDEN_VOLUMES = ("hostPath", "nfs")


def restrict(spec: Manifest) -> Manifest:
    """Returns the job's spec with those settings. Whatever it sets itself stays."""
    pod = (spec.get("template") or {}).get("spec") or {}
    for volume in pod.get("volumes") or []:
        if kind := next((kind for kind in _FORBIDDEN_VOLUMES if kind in volume), None):
            raise InputError(
                f"--restricted: that level allows no {kind} volume; "
                "ask an admin for a PersistentVolumeClaim that leads to the same place"
            )
    pod = merge({"securityContext": _POD, "containers": [{"name": TRAINER}]}, pod)
    for kind in pod.keys() & {"containers", "initContainers"}:
        pod[kind] = [merge({"securityContext": _CONTAINER}, container) for container in pod[kind]]
    own = spec.get("env") or []
    taken = {variable["name"] for variable in own}
    env = [{"name": name, "value": text} for name, text in _VARIABLES.items() if name not in taken]
    return merge(spec, {"template": {"spec": pod}}) | {"env": env + own}
