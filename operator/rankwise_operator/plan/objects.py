"""The Service, ConfigMap, Secret and pods of a job."""

import base64
import copy
import json
from dataclasses import dataclass, replace

from rankwise.protocol import codec, config
from rankwise.protocol.config import AutoInit, Handover, JobConfig, LaunchMode, Variable
from rankwise.protocol.history import History, Policy
from rankwise.protocol.identity import NodePosition, node_identity
from rankwise.protocol.revisions import Revision
from rankwise.protocol.roster import Roster, Vacancy
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import DEFAULT_GRACE_SECONDS, trainer
from rankwise_operator.plan import checkpoints, code, gangs, names, outputs
from rankwise_operator.plan.affinity import Avoidance, avoid
from rankwise_operator.plan.bundle import worker_zip
from rankwise_operator.plan.cluster_config import ClusterConfig
from rankwise_operator.plan.gpus import whole_nvidia_gpus
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.template import (
    coordinator_port,
    has_movable_coordinator,
    listen_port,
    pod_template,
)

# Replacements are made from this stored copy, so that an operator upgrade changes no running job.
TEMPLATE_FILE = "pod.json"


@dataclass(frozen=True)
class NewPod:
    """What sets one pod apart from the template that all of the job's pods share."""

    node: int  # its index
    incarnation: int = 0
    handover: Handover = Handover()
    failed_starts: int = 0  # earlier pods in a row that ended without having run a rank
    avoidance: Avoidance = Avoidance()


def all_objects(job: TrainingJob, token: str, cluster_config: ClusterConfig) -> list[Manifest]:
    """Every object of a new job, for `rankwise render`.

    The Service's name stands in for its IP, which is not known yet.
    """
    template = pod_template(job, names.base_name(job), cluster_config.profiles.choose(job))
    pods = [pod(job, template, NewPod(node)) for node in range(job.spec.pods)]
    shared = [service(job, template), config_map(job, template), secret(job, token)]
    return [
        *shared,
        *filter(None, [cluster_config.network_policy(job), group(job, template)]),
        *pods,
    ]


def group(job: TrainingJob, template: Manifest) -> Manifest | None:
    """The gang scheduler's PodGroup, if the operator has to create one."""
    gang = gangs.of_pod(template)
    spec = gang.group_spec(job, template)
    return spec and _object(job, gang.kind) | {"apiVersion": gang.api_versions[0], "spec": spec}


def service(job: TrainingJob, template: Manifest, index: int = 0, incarnation: int = 0) -> Manifest:
    """The Service through which new agents find the coordinator. It selects this one pod."""
    # The protocol is named so that a service mesh does not wait to detect it.
    port = {"name": "coordinator", "port": coordinator_port(template), "appProtocol": "tcp"}
    if (target := listen_port(template, index)) != port["port"]:
        port["targetPort"] = target
    return _object(job, "Service") | {
        "spec": {
            "selector": names.pod_labels(job, index, incarnation),
            "publishNotReadyAddresses": True,  # agents need not wait for that pod's readiness
            "ports": [port],
        }
    }


def job_config(job: TrainingJob, template: Manifest) -> JobConfig:
    """What the agents need to know of the spec."""
    return JobConfig(
        command=tuple(job.spec.command),
        run_id=names.uid(job),
        auto_init=AutoInit(job.spec.auto_init),
        launch=LaunchMode(job.spec.launch),
        prepare=job.spec.prepare,
        gpus=whole_nvidia_gpus(trainer(template)),
        working_dir=trainer(template).get("workingDir", job.spec.working_dir),
        pod_grace_seconds=template["spec"].get(
            "terminationGracePeriodSeconds", DEFAULT_GRACE_SECONDS
        ),
        files=job.spec.files,
        resume_args=tuple(job.spec.resume_args),
        checkpoint=checkpoints.for_worker(job),
        name=job.metadata.name,
        output_folder=outputs.folder(job),
        takes_over=bool(job.spec.takes_over),
    )


def config_map(job: TrainingJob, template: Manifest) -> Manifest:
    """The ConfigMap with the job's configuration, its pod template and the worker itself."""
    return _object(job, "ConfigMap") | {
        "immutable": True,  # so that no kubelet has to watch it
        "data": {
            config.JOB_FILE: codec.dumps(job_config(job, template)),
            TEMPLATE_FILE: json.dumps(template),
        },
        "binaryData": {config.WORKER_FILE: base64.b64encode(worker_zip()).decode()},
    }


def stored_template(stored_config_map: Manifest) -> Manifest:
    return dict(json.loads(stored_config_map["data"][TEMPLATE_FILE]))


def secret(job: TrainingJob, token: str) -> Manifest:
    return _object(job, "Secret") | {
        "metadata": names.metadata(job, names.lasting_name(job)),
        "immutable": True,
        "stringData": {config.TOKEN_FILE: token},
    }


def roster(
    job: TrainingJob, coordinator: int = 0, indices: int = 0, vacancies: tuple[Vacancy, ...] = ()
) -> Roster:
    spec, generation = job.spec, job.metadata.generation or 0
    sizes = spec.nodes, spec.least_nodes, spec.pods - spec.nodes
    return Roster(*sizes, max(indices, spec.pods), generation, coordinator, vacancies)


def worker_policy(job: TrainingJob, roster: Roster | None = None) -> Policy:
    """What can be edited, with the longest stop grace that any of the job's pods may go by."""
    spec, longest = job.spec, job.status.longest_stop_grace_seconds or 0
    policy = replace(
        spec.failure_policy.for_worker(),
        roster=roster,
        fetch_seconds=spec.fetch_seconds or 0,
        revision=Revision(spec.revision, spec.code.digest) if spec.revision else None,
    )
    if longest <= policy.stop_grace_seconds:
        return policy
    return replace(policy, longest_stop_grace_seconds=longest)


def policy_annotation(
    job: TrainingJob, roster: Roster | None = None, history: History | None = None
) -> dict[str, str]:
    """The failure policy and the roster, as the pod annotation from which an agent reads them."""
    policy = replace(worker_policy(job, roster), history=history)
    return {names.POLICY_ANNOTATION: codec.dumps(policy)}


def pod(job: TrainingJob, template: Manifest, new: NewPod, coordinator: int | None = 0) -> Manifest:
    """One pod, from the shared template.

    `coordinator` is the index of the pod that is to run that, or None if it cannot move.
    """
    given = None
    if coordinator is not None and has_movable_coordinator(template):
        given = roster(job, coordinator)
    metadata = names.metadata(job, names.pod_name(job, new.node, new.incarnation))
    metadata["labels"] |= names.pod_labels(job, new.node, new.incarnation)
    metadata["annotations"] = policy_annotation(job, given) | {
        names.HANDOVER_ANNOTATION: codec.dumps(new.handover),
        names.FAILED_STARTS_ANNOTATION: str(new.failed_starts),
    }
    if job.metadata.uid:  # no operator would remove it from a pod that is only being rendered
        metadata["finalizers"] = [names.POD_FINALIZER]
    if new.avoidance.avoided:
        metadata["annotations"][names.AVOIDANCE_ANNOTATION] = codec.dumps(new.avoidance)
    result = merge(copy.deepcopy(template), {"metadata": metadata})
    code.bring_up_to_date(result, job)
    avoid(result["spec"], new.avoidance)
    port = ready_port(template, new.node)
    values = node_identity(NodePosition(new.node, job.spec.nodes, job.spec.procs)) | {
        Variable.INCARNATION.value: str(new.incarnation),
        Variable.READY_PORT.value: str(port),
    }
    container = trainer(result)
    for entry in container["env"]:
        if entry["name"] == Variable.LISTEN_PORT:
            entry["value"] = str(listen_port(template, new.node))
    # First, so that the user's variables can refer to them.
    container["env"][:0] = [{"name": name, "value": value} for name, value in values.items()]
    container.setdefault("readinessProbe", {"tcpSocket": {"port": port}, "periodSeconds": 2})
    return {"apiVersion": "v1", "kind": "Pod", **result}


def ready_port(template: Manifest, node: int) -> int:
    """The port of a node's readiness probe.

    Each node has its own, since two pods on the host network may share a machine.
    """
    return coordinator_port(template) + 1 + node


def _object(job: TrainingJob, kind: str) -> Manifest:
    return {"apiVersion": "v1", "kind": kind, "metadata": names.metadata(job, names.base_name(job))}
