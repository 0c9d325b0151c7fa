"""Reads a job's pods.

The state of the trainer container is what counts, since a sidecar can keep a pod running.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pydantic_core

from rankwise.protocol import codec
from rankwise.protocol.config import Handover
from rankwise.protocol.history import Policy
from rankwise.protocol.messages import TerminationMessage
from rankwise.protocol.roster import Roster
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import DEFAULT_GRACE_SECONDS, TRAINER, trainer
from rankwise_operator.decide import times
from rankwise_operator.plan import gangs, names
from rankwise_operator.plan.affinity import Avoidance
from rankwise_operator.plan.template import listen_port, node_count

# How long after the trainer's exit to wait for the kubelet to mark the pod as evicted.
_SIDECAR_SECONDS = 5  # an eviction would have ended a running sidecar by then
_TEARDOWN_SECONDS = 30  # a busy kubelet may need this long for a pod in which nothing runs


@dataclass(frozen=True)
class Pod:
    """A read-only view of one pod as the API server returned it. It must have the job's labels."""

    manifest: Manifest

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])

    @property
    def node(self) -> int:
        """The pod's index in the job, which is also the node that it runs until nodes are moved.

        The Kubernetes Node that it runs on is `machine`.
        """
        return int(self.manifest["metadata"]["labels"][names.NODE_LABEL])

    @property
    def incarnation(self) -> int:
        return int(self.manifest["metadata"]["labels"][names.INCARNATION_LABEL])

    @property
    def placement(self) -> int:
        return int(self.manifest["metadata"]["labels"].get(names.PLACEMENT_LABEL, 0))

    @property
    def base_name(self) -> str:
        """The name of the Service, ConfigMap and group of this pod's placement."""
        labels = self.manifest["metadata"]["labels"]
        return names.base_name_of(labels[names.JOB_LABEL], labels[names.UID_LABEL], self.placement)

    @property
    def gang(self) -> gangs.Gang:
        return gangs.of_pod(self.manifest)

    @property
    def machine(self) -> str | None:
        machine: str | None = self.manifest["spec"].get("nodeName")
        return machine

    @property
    def annotations(self) -> Manifest:
        return dict(self.manifest["metadata"].get("annotations", {}))

    @property
    def finalizers(self) -> list[str]:
        return list(self.manifest["metadata"].get("finalizers", []))

    @property
    def failed_starts(self) -> int:
        """How many of this node's pods in a row, before this one, ended without starting a rank."""
        return int(self.annotations.get(names.FAILED_STARTS_ANNOTATION, 0))

    @property
    def handover(self) -> Handover:
        """What the operator told this pod's agent about the job's history and the previous pod."""
        return codec.loads(Handover, self.annotations.get(names.HANDOVER_ANNOTATION, "{}"))

    @property
    def has_roster(self) -> bool:
        """Whether its agent can run any node, and the coordinator. Release 0.1.0's cannot."""
        return '"roster":' in self.annotations.get(names.POLICY_ANNOTATION, "")

    @property
    def roster(self) -> Roster:
        """The job's size, as this pod was last told."""
        policy = codec.loads(Policy, self.annotations.get(names.POLICY_ANNOTATION, "{}"))
        return policy.roster or Roster(node_count(self.manifest), node_count(self.manifest))

    @property
    def listen_port(self) -> int:
        return listen_port(self.manifest, self.node)

    @property
    def avoidance(self) -> Avoidance:
        return codec.loads(Avoidance, self.annotations.get(names.AVOIDANCE_ANNOTATION, "{}"))

    @property
    def given_up(self) -> str | None:
        """Why the job no longer counts on this pod, although Kubernetes says that it runs."""
        return self.annotations.get(names.GIVEN_UP_ANNOTATION)

    @property
    def container(self) -> Manifest:
        """The trainer container's spec."""
        return trainer(self.manifest)

    @property
    def created(self) -> float:
        return times.parse(self.manifest["metadata"]["creationTimestamp"])

    @property
    def deletion_deadline(self) -> float | None:
        """When a terminating pod's grace period ends."""
        stamp = self.manifest["metadata"].get("deletionTimestamp")
        return times.parse(stamp) if stamp else None

    @property
    def is_deleted_by_force(self) -> bool:
        """Whether only finalizers keep this pod, although its trainer was never seen to exit."""
        has_no_grace = self.manifest["metadata"].get("deletionGracePeriodSeconds") == 0
        return has_no_grace and not self.has_exited

    @property
    def stop_deadline(self) -> float:
        """When the grace period ends of a pod that is terminating, or that the operator ended."""
        stamp = self.annotations.get(names.ENDED_ANNOTATION)
        return self.deletion_deadline or (times.parse(stamp) + self.grace if stamp else math.inf)

    @property
    def grace(self) -> int:
        return int(
            self.manifest["spec"].get("terminationGracePeriodSeconds", DEFAULT_GRACE_SECONDS)
        )

    @property
    def is_ended_by_operator(self) -> bool:
        """Whether the operator has told the kubelet to stop this pod, with `EndPod`."""
        return bool(self.manifest["spec"].get("activeDeadlineSeconds") == 1)

    @property
    def status(self) -> Manifest:
        return dict(self.manifest.get("status", {}))

    def condition(self, kind: str) -> Manifest:
        conditions = self.status.get("conditions", [])
        return next((condition for condition in conditions if condition["type"] == kind), {})

    @cached_property
    def containers(self) -> list[Manifest]:
        """The statuses of all containers, including init containers."""
        status = self.status
        return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]

    @property
    def trainer(self) -> Manifest:
        """The trainer container's status."""
        return next(
            (container for container in self.containers if container["name"] == TRAINER), {}
        )

    @property
    def termination(self) -> Manifest:
        """The trainer's `terminated` state, which is empty until it has exited."""
        return dict(self.trainer.get("state", {}).get("terminated", {}))

    @property
    def has_exited(self) -> bool:
        """Whether the kubelet saw the trainer exit, rather than lost track of the container."""
        return bool(self.termination) and self.termination.get("reason") != "ContainerStatusUnknown"

    @property
    def is_running(self) -> bool:
        return "running" in self.trainer.get("state", {})

    @property
    def is_ready(self) -> bool:
        return (
            bool(self.trainer.get("ready")) and self.deletion_deadline is None and not self.given_up
        )

    @property
    def readiness_changed(self) -> float:
        stamp = self.condition("ContainersReady").get("lastTransitionTime")
        return times.parse(stamp) if stamp else 0.0

    @property
    def holds_resources(self) -> bool:
        """Whether the scheduler and quotas still count this pod's requests."""
        return self.status.get("phase") not in ("Succeeded", "Failed")

    @property
    def holds_a_machine(self) -> bool:
        return self.holds_resources and bool(self.machine)

    @property
    def has_ended(self) -> bool:
        return bool(self.termination) or not self.holds_resources

    @property
    def is_lost(self) -> bool:
        """Whether its node needs a new pod: it has ended, was given up on or is being deleted."""
        return self.has_ended or bool(self.given_up) or self.deletion_deadline is not None

    @property
    def reason_known_at(self) -> float:
        """Until when to wait for the kubelet to say why the trainer exited, or 0 for no wait.

        The kubelet gives an eviction's reason only once the whole pod has ended.
        """
        stamp = self.termination.get("finishedAt")
        if self.termination and not stamp:  # the kubelet has removed the container, and its times
            stamp = self.condition("Ready").get("lastTransitionTime")
        is_open = stamp and self.holds_resources and self.deletion_deadline is None
        has_sidecar = any("running" in container.get("state", {}) for container in self.containers)
        wait = _SIDECAR_SECONDS if has_sidecar else _TEARDOWN_SECONDS
        return times.parse(str(stamp)) + wait if is_open else 0.0

    @property
    def has_logs(self) -> bool:
        return any("containerID" in container for container in self.containers)

    @cached_property
    def termination_message(self) -> TerminationMessage | None:
        """The agent's termination message, or as much of it as Kubernetes has kept."""
        text = self.termination.get("message", "")
        with contextlib.suppress(ValueError):
            text = text[text.index("{") :]
            data = pydantic_core.from_json(text, allow_partial=True)
            if "message" not in data:  # even the start of it shows that the history is whole
                data = pydantic_core.from_json(text, allow_partial="trailing-strings")
            history = data.get("history")
            if "message" not in data and isinstance(history, dict):
                del data["history"]  # it was cut short, and partial counts would mislead
            if "outcome" in data or "ran" in data:
                return codec.build(TerminationMessage, data)
        return None


def owned(manifests: Iterable[Manifest], uid: str) -> list[Pod]:
    """The pods of the job with this UID, by node and then oldest first.

    It goes by owner references, because anybody can copy labels.
    """
    pods = [
        Pod(manifest)
        for manifest in manifests
        if any(owner["uid"] == uid for owner in manifest["metadata"].get("ownerReferences", []))
    ]
    return sorted(pods, key=lambda pod: (pod.node, pod.incarnation))


def orphaned(manifests: Iterable[Manifest], uid: str | None) -> list[Pod]:
    """The pods that are being deleted along with an earlier job of the same name.

    `uid` is that of the job which has the name now, if there is one.
    """
    return [
        Pod(manifest)
        for manifest in manifests
        if "deletionTimestamp" in manifest["metadata"]
        and manifest["metadata"]["labels"].get(names.UID_LABEL, uid) != uid
    ]


def in_placement(job: TrainingJob, pods: Iterable[Pod]) -> list[Pod]:
    """The pods of the job's current placement."""
    return [pod for pod in pods if pod.placement == job.status.placed.number]


def termination_messages(pods: Iterable[Pod]) -> list[TerminationMessage]:
    return [pod.termination_message for pod in pods if pod.termination_message]


def gang_of(job: TrainingJob, pods: Sequence[Pod]) -> gangs.Gang:
    """The gang that a placement's pods were made for, or if it has none, the spec's."""
    return pods[0].gang if pods else gangs.of_job(job)


def current(pods: Iterable[Pod]) -> dict[int, Pod]:
    """The latest pod of each index."""
    return {pod.node: pod for pod in sorted(pods, key=lambda pod: pod.incarnation)}


def wanted(job: TrainingJob, pods: Iterable[Pod]) -> dict[int, Pod]:
    """Like `current`, but without the pods that scaling down has made surplus."""
    return current(pod for pod in pods if pod.node < job.spec.pods)
