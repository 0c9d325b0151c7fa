"""Kubeflow's PyTorchJob, `kubeflow.org/v1`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field

from rankwise.text import clip, count
from rankwise_cli.errors import InputError
from rankwise_cli.importers.draft import Draft, Sources
from rankwise_cli.importers.launch import KubeflowLaunch, set_command
from rankwise_cli.importers.models import Foreign, Object, Template, read
from rankwise_cli.output import as_json
from rankwise_operator.api.base import Manifest
from rankwise_operator.plan.gangs.kueue import QUEUE_LABEL
from rankwise_operator.plan.merge import merge

# Under the restart policy ExitCode, Kubeflow retries only the exit codes of signals, from 128 up.
_PERMANENT_CODES = list(range(1, 128))


class _Replicas(Foreign):
    replicas: int = Field(default=1, ge=0)
    restart_policy: str = "OnFailure"
    template: Template


class _Scheduling(Foreign):
    queue: str | None = None
    priority_class: str | None = None
    min_available: int | None = None
    schedule_timeout_seconds: int | None = None


class _RunPolicy(Foreign):
    backoff_limit: int | None = None
    active_deadline_seconds: int | None = None
    ttl_seconds_after_finished: int | None = None
    suspend: bool = False
    clean_pod_policy: str = "None"
    scheduling_policy: _Scheduling | None = None


class _Elastic(Foreign):
    min_replicas: int | None = Field(default=None, ge=0)
    max_replicas: int | None = Field(default=None, ge=0)
    max_restarts: int | None = None
    n_proc_per_node: int | None = None
    rdzv_backend: str | None = None


class _Spec(Foreign):
    pytorch_replica_specs: Annotated[dict[str, _Replicas], Field(min_length=1)]
    nproc_per_node: str | int = "auto"
    elastic_policy: _Elastic | None = None
    run_policy: _RunPolicy = _RunPolicy()


class _Job(Object):
    spec: _Spec


def convert(document: Manifest, sources: Sources) -> Draft:
    """Converts each role, keeps the first, and notes where the Worker differs from the Master."""
    job = read(_Job, document)
    roles = {name.capitalize(): role for name, role in job.spec.pytorch_replica_specs.items()}
    if unknown := roles.keys() - {"Master", "Worker"}:
        raise InputError(f"spec.pytorchReplicaSpecs: expected Master or Worker, not {min(unknown)}")
    if not (roles := {name: role for name, role in sorted(roles.items()) if role.replicas}):
        raise InputError("spec.pytorchReplicaSpecs: has no replicas; give it at least one")
    pods, elastic = sum(role.replicas for role in roles.values()), job.spec.elastic_policy
    size, notes = _size(job, pods)
    procs = int(text) if (text := str(job.spec.nproc_per_node)).isdecimal() else None
    # In a PyTorchJob, RANK counts pods, and so does WORLD_SIZE unless nprocPerNode is a number.
    world = str(size["nodes"] * (procs or 1))
    if "minNodes" in size:
        world = "$(WORLD_SIZE)" if procs else "$(NNODES)"
    variables = {"RANK": "$(NODE_RANK)", "WORLD_SIZE": world}
    kubeflow = KubeflowLaunch(
        (elastic and elastic.n_proc_per_node) or procs, elastic=_elastic_variables(elastic)
    )
    kubeflow = dataclasses.replace(kubeflow, variables=variables if "Master" in roles else {})
    draft, *others = [_convert(job, role, size, kubeflow, sources) for role in roles.values()]
    draft.notes += notes
    for other in others:
        draft.notes += [
            f"every node is like the Master, but the Worker's {where} was {value}"
            for where, value in _differences(draft.spec, other.spec)
        ]
    return draft


def _size(job: _Job, pods: int) -> tuple[dict[str, int], list[str]]:
    """The spec's fields for the job's size, and notes on what they cannot say.

    Kubeflow makes as many pods as there are replicas, and gives torchrun the elastic range as its
    --nnodes. One end of the range stands for both.
    """
    elastic = job.spec.elastic_policy or _Elastic()
    least = elastic.min_replicas or elastic.max_replicas or pods
    most = elastic.max_replicas or least
    if least > most:
        raise InputError(f"spec.elasticPolicy: minReplicas is {least}, above maxReplicas of {most}")
    nodes, notes = min(pods, most), []
    size = {"nodes": nodes}
    if pods > most:  # torchrun keeps these waiting until another node is lost
        size["spareNodes"] = pods - most
    if most > pods:
        notes.append(
            "elasticPolicy's range is not carried over above the replicas; "
            f"`rankwise scale` grows the job, which has {count(nodes, 'node')}"
        )
    if least < nodes and QUEUE_LABEL in job.metadata.labels:
        notes.append("minReplicas is not carried over: Kueue admits a fixed group of pods")
    elif least < nodes:
        size["minNodes"] = least
    return size, notes


def _elastic_variables(elastic: _Elastic | None) -> dict[str, str]:
    """Values that work here, for the variables that Kubeflow sets only under an elasticPolicy."""
    if not elastic:
        return {}
    return {
        "PET_RDZV_BACKEND": elastic.rdzv_backend or "c10d",
        "PET_RDZV_ENDPOINT": "$(MASTER_ADDR):$(MASTER_PORT)",
        "PET_MAX_RESTARTS": "0",  # Rankwise does the restarting
    }


def _convert(
    job: _Job, role: _Replicas, size: Mapping[str, int], kubeflow: KubeflowLaunch, sources: Sources
) -> Draft:
    draft, policy = Draft(job, dict(size)), job.spec.run_policy
    set_command(draft, draft.take_pod(role.template.pod(), "pytorch", sources.entrypoint), kubeflow)
    _set_restarts(draft, role.restart_policy, job.spec)
    if policy.scheduling_policy:
        _set_scheduling(draft, policy.scheduling_policy)
    draft.spec |= {
        "suspend": policy.suspend or None,
        "activeDeadlineSeconds": policy.active_deadline_seconds,
        "ttlSecondsAfterFinished": policy.ttl_seconds_after_finished,
    }
    if policy.clean_pod_policy == "All":
        draft.notes.append("cleanPodPolicy is not carried over: pods stay, without their GPUs")
    return draft


def _set_restarts(draft: Draft, restart_policy: str, spec: _Spec) -> None:
    in_place = spec.elastic_policy.max_restarts if spec.elastic_policy else None
    of_pods = 0 if restart_policy == "Never" else spec.run_policy.backoff_limit
    limit = max((number for number in (in_place, of_pods) if number is not None), default=None)
    draft.spec["failurePolicy"] = {} if limit is None else {"maxRestarts": limit}
    if of_pods is None:
        draft.notes.append("without a backoffLimit it restarted for ever; now maxRestarts counts")
    if restart_policy == "ExitCode":
        draft.spec["failurePolicy"]["failOnExitCodes"] = _PERMANENT_CODES
    elif restart_policy not in ("Never", "OnFailure"):
        draft.notes.append(
            f"restartPolicy {restart_policy} is not carried over: only failures restart"
        )


def _set_scheduling(draft: Draft, policy: _Scheduling) -> None:
    gang = "Coscheduling" if policy.schedule_timeout_seconds and not policy.queue else "Volcano"
    wanted = {
        "gang": gang,
        "queue": policy.queue,
        "timeoutSeconds": policy.schedule_timeout_seconds,
    }
    draft.spec["scheduling"] = merge({}, wanted)
    draft.notes.append(f"schedulingPolicy does not name its scheduler; {gang} is assumed")
    if policy.priority_class:
        priority = {"spec": {"priorityClassName": policy.priority_class}}
        draft.spec["template"] = merge(priority, draft.spec["template"])
    least = draft.spec.get("minNodes") or draft.spec["nodes"]
    if policy.min_available not in (None, least):
        draft.notes.append(
            f"minAvailable is not carried over: the gang needs {count(least, 'pod')}"
        )


def _differences(ours: object, theirs: object, where: str = "") -> Iterator[tuple[str, str]]:
    """Yields the path, and the value in `theirs`, of each field in which the two differ."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from _differences(ours.get(key), theirs.get(key), f"{where}.{key}")
    elif ours != theirs:
        yield where[1:], "not set" if theirs is None else clip(as_json(theirs), 500)
