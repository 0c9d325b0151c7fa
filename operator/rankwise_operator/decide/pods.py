"""Reads a pod. The trainer container is what counts, since a sidecar can keep the pod running."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import pydantic_core

from rankwise.protocol import codec
from rankwise.protocol.config import Handover
from rankwise.protocol.messages import TerminationMessage
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import TRAINER, trainer
from rankwise_operator.decide import times
from rankwise_operator.plan import gangs, names
from rankwise_operator.plan.affinity import Avoidance

# After the trainer's end. An eviction ends a sidecar within the first, and a busy kubelet may need
# the second to take down a pod in which nothing runs.
_SIDECAR_SECONDS, _TEARDOWN_SECONDS = 5, 30


@dataclass(frozen=True)
class Pod:
    manifest: Manifest

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def node(self) -> int:
        return int(self.manifest["metadata"]["labels"][names.NODE_LABEL])

    @property
    def incarnation(self) -> int:
        return int(self.manifest["metadata"]["labels"][names.INCARNATION_LABEL])

    @property
    def placement(self) -> int:
        return int(self.manifest["metadata"]["labels"].get(names.PLACEMENT_LABEL, 0))

    @property
    def base_name(self) -> str:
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
    def false_starts(self) -> int:
        return int(self.annotations.get(names.FALSE_STARTS_ANNOTATION, 0))

    @property
    def handover(self) -> Handover:
        return codec.loads(Handover, self.annotations.get(names.HANDOVER_ANNOTATION, "{}"))

    @property
    def avoidance(self) -> Avoidance:
        return codec.loads(Avoidance, self.annotations.get(names.AVOIDANCE_ANNOTATION, "{}"))

    @property
    def given_up(self) -> str | None:
        """Why the job no longer counts on this pod, although Kubernetes says that it runs."""
        return self.annotations.get(names.GIVEN_UP_ANNOTATION)

    @property
    def container(self) -> Manifest:
        """The trainer's spec."""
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
    def stop_deadline(self) -> float:
        """The same, also for a pod that the operator has ended and kept."""
        stamp = self.annotations.get(names.ENDED_ANNOTATION)
        grace = int(self.manifest["spec"].get("terminationGracePeriodSeconds", 30))
        return self.deletion_deadline or (times.parse(stamp) + grace if stamp else math.inf)

    @property
    def status(self) -> Manifest:
        return dict(self.manifest.get("status", {}))

    def condition(self, kind: str) -> Manifest:
        return next((it for it in self.status.get("conditions", []) if it["type"] == kind), {})

    @cached_property
    def containers(self) -> list[Manifest]:
        status = self.status
        return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]

    @property
    def trainer(self) -> Manifest:
        return next((it for it in self.containers if it["name"] == TRAINER), {})

    @property
    def termination(self) -> Manifest:
        return dict(self.trainer.get("state", {}).get("terminated", {}))

    @property
    def is_running(self) -> bool:
        return "running" in self.trainer.get("state", {})

    @property
    def is_ready(self) -> bool:
        return (
            bool(self.trainer.get("ready")) and self.deletion_deadline is None and not self.given_up
        )

    @property
    def holds_resources(self) -> bool:
        return self.status.get("phase") not in ("Succeeded", "Failed")

    @property
    def holds_a_machine(self) -> bool:
        return self.holds_resources and bool(self.machine)

    @property
    def has_ended(self) -> bool:
        return bool(self.termination) or not self.holds_resources

    @property
    def reason_known_at(self) -> float:
        """The kubelet gives an eviction's reason only with the pod's end, after the trainer's."""
        stamp = self.termination.get("finishedAt")
        if self.termination and not stamp:  # the kubelet has removed the container, and its times
            stamp = self.condition("Ready").get("lastTransitionTime")
        is_open = stamp and self.holds_resources and self.deletion_deadline is None
        has_sidecar = any("running" in it.get("state", {}) for it in self.containers)
        patience = _SIDECAR_SECONDS if has_sidecar else _TEARDOWN_SECONDS
        return times.parse(str(stamp)) + patience if is_open else 0.0

    @property
    def has_logs(self) -> bool:
        return any("containerID" in container for container in self.containers)

    @cached_property
    def termination_message(self) -> TerminationMessage | None:
        """The agent's termination message, or as much of it as Kubernetes has kept."""
        text = self.termination.get("message", "")
        with contextlib.suppress(ValueError):
            data = pydantic_core.from_json(text[text.index("{") :], allow_partial=True)
            history = data.get("history")
            if "message" not in data and isinstance(history, dict):
                del data["history"]  # cut short, and half a count is worse than none
            if "outcome" in data or "ran" in data:
                return codec.build(TerminationMessage, data)
        return None


def owned(manifests: Iterable[Manifest], uid: str) -> list[Pod]:
    """Oldest incarnation first. Labels can be copied, so ownership decides."""
    pods = [
        Pod(manifest)
        for manifest in manifests
        if any(owner["uid"] == uid for owner in manifest["metadata"].get("ownerReferences", []))
    ]
    return sorted(pods, key=lambda pod: (pod.node, pod.incarnation))


def orphaned(manifests: Iterable[Manifest], uid: str | None) -> list[Pod]:
    """Those that are being deleted along with an earlier job of this name."""
    return [
        Pod(it)
        for it in manifests
        if "deletionTimestamp" in it["metadata"]
        and it["metadata"]["labels"].get(names.UID_LABEL, uid) != uid
    ]


def in_placement(job: TrainingJob, pods: Iterable[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.placement == job.status.placed.number]


def current(pods: Iterable[Pod]) -> dict[int, Pod]:
    """Each node's latest pod."""
    return {pod.node: pod for pod in sorted(pods, key=lambda pod: pod.incarnation)}
