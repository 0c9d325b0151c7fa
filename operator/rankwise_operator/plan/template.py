"""The pod template that all of a job's nodes share.

It is merged from layers, each of which wins over those before it: the operator's defaults, the gang
scheduler's fields, the profile, the spec, the spec's `template`, and what Rankwise fixes.
"""

import copy
import functools

from rankwise.protocol import config
from rankwise.protocol.config import Variable
from rankwise.protocol.identity import IDENTITY
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import TRAINER, PodTemplate, trainer
from rankwise_operator.plan import code, command, gangs, names
from rankwise_operator.plan.affinity import exclude
from rankwise_operator.plan.gpus import hide_ungranted_gpus
from rankwise_operator.plan.merge import merge

CONFIG_FOLDER = "/etc/rankwise"
HOME_FOLDER = "/rankwise"
# Not the usual /dev/termination-log, which scripts write to.
TERMINATION_MESSAGE_PATH = "/dev/rankwise-note"
# Isolated and without site-packages, so nothing in the image can disturb the agent.
AGENT_FLAGS = ("-I", "-S")

COORDINATOR_PORT = 24000
_ANNOTATIONS = {
    "kubectl.kubernetes.io/default-container": TRAINER,
    # To save one machine, these autoscalers would otherwise stop every rank of the job.
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "linkerd.io/inject": "disabled",  # see `_istio_labels`
}
_ISTIO_INJECT = "sidecar.istio.io/inject"
_SHM_VOLUME = "rankwise-shm"
_RESERVED_VARIABLES = IDENTITY | set(Variable)

_NO_PROFILE = PodTemplate()


def pod_template(
    job: TrainingJob, coordinator: str, profile: PodTemplate = _NO_PROFILE
) -> Manifest:
    """Merges the layers. `coordinator` is the address at which agents find that."""
    layers, gang = _layers(job, profile), gangs.of_job(job)
    template = _defaults(job, coordinator, functools.reduce(merge, layers))
    template = merge(template, gang.pod_layer(job))
    for layer in layers:
        template = merge(template, _without_reserved_variables(layer))
    template = merge(template, _with_trainer(_fixed_in_trainer(job), restartPolicy="Never"))
    template = merge(
        template, {"metadata": {"annotations": {names.GANG_ANNOTATION: gang.name or None}}}
    )
    if all(mount.get("name") != _SHM_VOLUME for mount in trainer(template)["volumeMounts"]):
        volumes = template["spec"]["volumes"]
        template["spec"]["volumes"] = [
            volume for volume in volumes if volume.get("name") != _SHM_VOLUME
        ]
    for container in template["spec"].get("initContainers", []):
        # So that the job's status can quote the last output of one that fails.
        container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    exclude(template["spec"], job.spec.scheduling.exclude_machines or ())
    if not job.spec.gpus_per_node:
        hide_ungranted_gpus(template["spec"])
    return template


def overruled(job: TrainingJob) -> list[str]:
    """A warning for each of the user's settings that cannot take effect."""
    requested = functools.reduce(merge, _layers(job, _NO_PROFILE))
    wanted = trainer(requested)
    found = [
        f"env {entry['name']}" for entry in wanted["env"] if entry["name"] in _RESERVED_VARIABLES
    ]
    found += [
        f"the trainer's {field}"
        for field, ours in _fixed_in_trainer(job).items()
        if wanted.get(field, ours) != ours
    ]
    if requested["spec"].get("restartPolicy", "Never") != "Never":
        found.append("the pod's restartPolicy")
    warnings = [f"{setting} has no effect, because Rankwise sets it" for setting in found]
    if not command.mistake(job.spec) and (flags := command.ignored_flags(job.spec)):
        warnings.append(f"Rankwise takes torchrun's place, and ignores {', '.join(flags)}")
    return warnings


def coordinator_address(pod: Manifest) -> str:
    return _variable(pod, Variable.COORDINATOR)


def coordinator_port(pod: Manifest) -> int:
    return int(_variable(pod, Variable.PORT))


def listen_port(template: Manifest, index: int) -> int:
    """The port at which the pod with this index answers for the coordinator.

    On the host network each has its own, since two of them may share a machine.
    """
    is_shared = template["spec"].get("hostNetwork") and has_movable_coordinator(template)
    return coordinator_port(template) - (index if is_shared else 0)


def has_movable_coordinator(template: Manifest) -> bool:
    """False for a template that release 0.1.0 has stored, along with its worker."""
    return any(entry["name"] == Variable.LISTEN_PORT for entry in trainer(template)["env"])


def node_count(pod: Manifest) -> int:
    """How many nodes the job asked for when this pod was made."""
    return int(_variable(pod, "NNODES"))


def _variable(pod: Manifest, name: str) -> str:
    return next(str(entry["value"]) for entry in trainer(pod)["env"] if entry["name"] == name)


def _port(job: TrainingJob, wanted: Manifest) -> int:
    """Chooses the coordinator's port. `wanted` is the pod spec that the user has asked for."""
    if not wanted.get("hostNetwork"):
        return COORDINATOR_PORT
    # Jobs on one machine now share its ports. With the pods' readiness ports, which follow this
    # one, and their own ports, which precede it, the range stays below those of NodePorts and of
    # outgoing connections.
    return 20000 + int(names.fingerprint(job), 16) % 5000


def _fixed_in_trainer(job: TrainingJob) -> Manifest:
    """The trainer's fields that no template can change. None removes a field."""
    agent = ["python3", *AGENT_FLAGS, f"{CONFIG_FOLDER}/{config.WORKER_FILE}"]
    return {
        "command": [*job.spec.entrypoint, *agent],
        "args": None,
        "restartPolicy": None,
        "restartPolicyRules": None,
        "terminationMessagePath": TERMINATION_MESSAGE_PATH,
        # An agent that dies before it has written this file leaves its last output instead.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _with_trainer(container: Manifest, **pod_spec: object) -> Manifest:
    """A layer with these fields in the trainer container and in the pod's spec."""
    return {"spec": {**pod_spec, "containers": [{"name": TRAINER, **container}]}}


def _without_reserved_variables(layer: Manifest) -> Manifest:
    layer = copy.deepcopy(layer)
    for container in layer["spec"].get("containers", []):
        if container["name"] == TRAINER and "env" in container:
            env = container["env"]
            container["env"] = [entry for entry in env if entry["name"] not in _RESERVED_VARIABLES]
    return layer


def _layers(job: TrainingJob, profile: PodTemplate) -> list[Manifest]:
    """What the admin and the user asked for. Each layer wins over those before it."""
    spec = job.spec
    container: Manifest = {"env": [variable.manifest() for variable in spec.env]}
    if spec.image:
        container["image"] = spec.image
    if resources := spec.resources.manifest():
        container["resources"] = resources
    if spec.working_dir and spec.working_dir.startswith("/"):
        container["workingDir"] = spec.working_dir  # so that it holds for `entrypoint` too
    return [profile.manifest(), _with_trainer(container), spec.template.manifest()]


def _istio_labels(wanted: Manifest) -> dict[str, str]:
    """Keeps Istio's proxy out, unless the metadata that the user has asked for mentions it.

    A service mesh's proxy waits for a client's first bytes to tell the protocol, so it stalls one
    in which the server speaks first, as the coordinator does. This label would overrule Istio's
    older annotation of the same name, and the choice of a revision.
    """
    keys = {*wanted.get("labels", {}), *wanted.get("annotations", {})}
    return {} if keys & {_ISTIO_INJECT, "istio.io/rev"} else {_ISTIO_INJECT: "false"}


def _defaults(job: TrainingJob, coordinator: str, requested: Manifest) -> Manifest:
    """The first layer. `requested` is the template that will be merged over it."""
    spec, wanted = job.spec, requested["spec"]
    labels = _istio_labels(requested.get("metadata", {}))
    values = {
        Variable.COORDINATOR: coordinator,
        Variable.PORT: str(_port(job, wanted)),
        Variable.LISTEN_PORT: str(_port(job, wanted)),  # each pod gets its own value
        Variable.REVISION: "0",  # likewise
        Variable.CONFIG: CONFIG_FOLDER,
        Variable.HOME: HOME_FOLDER,
        Variable.TERMINATION_MESSAGE: TERMINATION_MESSAGE_PATH,
    }
    if spec.lease_seconds:
        values[Variable.LEASE] = str(spec.lease_seconds)
    fields = {Variable.ADDRESS: "status.podIP", Variable.MACHINE: "spec.nodeName"}
    container: Manifest = {
        "env": [{"name": name.value, "value": value} for name, value in values.items()]
        + [{"name": name.value, "valueFrom": _field(path)} for name, path in fields.items()],
        "volumeMounts": [
            {"name": code.CONFIG_VOLUME, "mountPath": CONFIG_FOLDER, "readOnly": True},
            {"name": "rankwise-home", "mountPath": HOME_FOLDER},
            {"name": _SHM_VOLUME, "mountPath": "/dev/shm"},
        ],
    }
    if spec.gpus_per_node and spec.gpu_resource:
        container["resources"] = {"limits": {spec.gpu_resource: str(spec.gpus_per_node)}}
    volumes = [
        {"name": code.CONFIG_VOLUME, "projected": {"sources": _config_sources(job)}},
        {"name": "rankwise-home", "emptyDir": {}},
        # NCCL and DataLoader workers need far more than a container's 64 MB.
        {"name": _SHM_VOLUME, "emptyDir": {"medium": "Memory"}},
    ]
    return {
        "metadata": {"labels": labels, "annotations": dict(_ANNOTATIONS)},
        **_with_trainer(
            container,
            volumes=volumes,
            # Mount a token only for a job that names a service account, and so wants one.
            **({} if "serviceAccountName" in wanted else {"automountServiceAccountToken": False}),
            # Each Service in the namespace would add variables, and every job has a Service.
            enableServiceLinks=False,
        ),
    }


def _config_sources(job: TrainingJob) -> list[Manifest]:
    """The sources of the projected volume that holds all that an agent reads at its start."""
    # Annotations, because the kubelet passes on an edit at once, but a ConfigMap's in minutes.
    annotations = {
        config.POLICY_FILE: names.POLICY_ANNOTATION,
        config.HANDOVER_FILE: names.HANDOVER_ANNOTATION,
    }
    items = [
        {"path": file, **_field(f"metadata.annotations['{key}']")}
        for file, key in annotations.items()
    ]
    return [
        {"configMap": {"name": names.base_name(job)}},
        {"secret": {"name": names.lasting_name(job)}},
        {"downwardAPI": {"items": items}},
        *code.sources(job),
    ]


def _field(path: str) -> Manifest:
    return {"fieldRef": {"fieldPath": path}}
