"""The manifest of a short-lived pod that mounts one of a job's volumes, to read from it."""

from rankwise_cli.client.remote import PYTHON
from rankwise_operator.api.base import GROUP, Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import TRAINER, trainer
from rankwise_operator.plan import names
from rankwise_operator.plan.volumes import ALWAYS_READ_ONLY, DIE_WITH_THE_POD, mount_of

LABEL = f"{GROUP}/reader-of"  # its value is the job's name
IDLE_SECONDS = 90
# The pod ends once it has had no SIGUSR1 for that long, as after the CLI was killed.
_PROGRAM = f"""\
import signal
signals = signal.SIGUSR1, signal.SIGTERM
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
while (got := signal.sigtimedwait(signals, {IDLE_SECONDS})) and got.si_signo == signal.SIGUSR1:
    pass
"""
KEEP_ALIVE = (*PYTHON, "-c", "import os, signal; os.kill(1, signal.SIGUSR1)")
_DEADLINE_SECONDS = 24 * 3600  # for one whose container never starts

# What decides whether a pod is admitted, gets its image, and may reach and read the volume.
_POD_FIELDS = (
    *("securityContext", "hostUsers", "runtimeClassName", "serviceAccountName"),
    *("imagePullSecrets", "nodeSelector", "tolerations"),
)
_CONTAINER_FIELDS = ("image", "imagePullPolicy", "securityContext")
# Labels and annotations from these domains would make it one of the job's pods or of a gang, give
# it the job's network devices, or keep its machine from being scaled down.
_DROPPED_DOMAINS = (
    *(GROUP, "kueue.x-k8s.io", "scheduling.x-k8s.io", "scheduling.k8s.io", "volcano.sh"),
    *("cni.cncf.io", "cni.projectcalico.org", "k8s.ovn.org", "networking.gke.io", "devices.gke.io"),
    *("container.apparmor.security.beta.kubernetes.io", "karpenter.sh"),
    "cluster-autoscaler.kubernetes.io",
)
_NOT_LASTING = (*DIE_WITH_THE_POD, *ALWAYS_READ_ONLY)


def lasting_volume(template: Manifest, path: str) -> tuple[Manifest, Manifest] | None:
    """The trainer's mount and the volume that hold an absolute path, if that outlives the pod."""
    volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
    mount = mount_of(path, template)
    if not mount or not (volume := volumes.get(mount["name"])):
        return None
    return None if any(kind in volume for kind in _NOT_LASTING) else (mount, volume)


def manifest(
    job: TrainingJob, template: Manifest, mount: Manifest, volume: Manifest, machine: str | None
) -> Manifest:
    """`template` is the job's, or one of its pods. `machine` is one that the job has run on."""
    model = trainer(template)
    container = _only(model, _CONTAINER_FIELDS) | {
        "name": TRAINER,
        "command": [*PYTHON, "-c", _PROGRAM],
        "volumeMounts": [mount | {"readOnly": True}],
        "resources": {
            "requests": {"cpu": "100m", "memory": "128Mi"},
            "limits": {"cpu": "1", "memory": "256Mi"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # PATH may be what finds python3. CUDA images would otherwise be shown the machine's GPUs.
    env = [
        entry
        for entry in model["env"]
        if entry["name"] == "PATH" or f"$({entry['name']})" in mount.get("subPathExpr", "")
    ]
    container["env"] = [*env, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    spec = _only(template["spec"], _POD_FIELDS) | {
        "containers": [container],
        "volumes": [volume],
        "affinity": {"nodeAffinity": _node_affinity(template, volume, machine)},
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _DEADLINE_SECONDS,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(job, template), "spec": spec}


def _metadata(job: TrainingJob, template: Manifest) -> Manifest:
    owner = names.metadata(job, "")["ownerReferences"][0]
    labels, annotations = (
        {
            key: value
            for key, value in template["metadata"].get(kind, {}).items()
            if not key.partition("/")[0].endswith(_DROPPED_DOMAINS)
        }
        for kind in ("labels", "annotations")
    )
    return {
        "generateName": f"{names.lasting_name(job)}-reader-",
        "labels": labels | {LABEL: job.metadata.name},
        "annotations": annotations,
        "ownerReferences": [_only(owner, ("apiVersion", "kind", "name", "uid"))],
    }


def _node_affinity(template: Manifest, volume: Manifest, machine: str | None) -> Manifest:
    """A machine that the job has run on has its image, and only that one has its hostPath."""
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = _only(template["spec"].get("affinity", {}).get("nodeAffinity", {}), (required,))
    if not (machine := machine or template["spec"].get("nodeName")):
        return affinity
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [machine]}]}
    if "hostPath" in volume:
        return {required: {"nodeSelectorTerms": [term]}}
    preferred = [{"weight": 100, "preference": term}]
    return affinity | {"preferredDuringSchedulingIgnoredDuringExecution": preferred}


def _only(given: Manifest, fields: tuple[str, ...]) -> Manifest:
    return {field: given[field] for field in fields if field in given}
