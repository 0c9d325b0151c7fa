"""The writes that a decision can ask for. `controller/executor.py` carries them out in order."""

from dataclasses import dataclass

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.status import WaitingReason
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names
from rankwise_operator.plan.gangs import Gang
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.objects import NewPod


@dataclass(frozen=True)
class CreatePods:
    """Creates these pods, after whatever they need and lack: the Service, ConfigMap and so on."""

    pods: tuple[NewPod, ...]  # empty to recreate only those of the others that were deleted
    coordinator_incarnation: int = 0  # of the coordinator's pod, which the Service is to select
    address: str | None = None  # the Service's, if there are pods that dial it already
    coordinator: int | None = 0  # that pod's index, or None if it must be 0
    is_resized: bool = False  # so a gang scheduler's group is out of date


@dataclass(frozen=True)
class PatchPod:
    """Applies a JSON merge patch to a pod."""

    name: str
    patch: Manifest


@dataclass(frozen=True)
class GiveUpOnPod:
    """Annotates an unreachable pod as lost, so that this and any later operator replaces it."""

    pod: Pod
    reason: str  # completes a sentence that begins with the pod's name

    @property
    def patch(self) -> Manifest:
        return {"metadata": {"annotations": {names.GIVEN_UP_ANNOTATION: self.reason}}}

    @property
    def annotated_pod(self) -> Pod:
        """The pod as it is once the patch has been applied."""
        return Pod(merge(self.pod.manifest, self.patch))


@dataclass(frozen=True)
class EndPod:
    """Has the kubelet stop a pod's containers. That frees its GPUs, and keeps its logs."""

    pod: Pod
    time: str

    @property
    def patch(self) -> Manifest:
        return {
            "metadata": {"annotations": {names.ENDED_ANNOTATION: self.time}},
            "spec": {"activeDeadlineSeconds": 1},
        }


@dataclass(frozen=True)
class DeletePod:
    pod: Pod
    grace_seconds: int | None = None  # None leaves the pod's own grace period


@dataclass(frozen=True)
class ForceDeletePod:
    """Removes a pod at once, without waiting for its kubelet or its gang scheduler."""

    pod: Pod


@dataclass(frozen=True)
class RemoveFinalizer:
    """Removes the operator's own finalizer, so that nothing here delays the pod's deletion."""

    pod: Pod


@dataclass(frozen=True)
class DeleteGroup:
    """Deletes a gang scheduler's PodGroup or Workload."""

    gang: Gang
    name: str


@dataclass(frozen=True)
class DeletePlacement:
    """Deletes the current placement's group, Service and ConfigMap."""

    fallback_gang: Gang  # used if the placement's ConfigMap is gone, or names no gang


@dataclass(frozen=True)
class DeleteJob:
    """Deletes the job after `ttlSecondsAfterFinished`. Kubernetes then deletes what it owns."""


Action = (
    CreatePods
    | PatchPod
    | GiveUpOnPod
    | EndPod
    | DeletePod
    | ForceDeletePod
    | RemoveFinalizer
    | DeleteGroup
    | DeletePlacement
    | DeleteJob
)


@dataclass(frozen=True)
class Refusal:
    """Why one of a job's objects could not be created."""

    message: str
    reason: WaitingReason = WaitingReason.CREATION_REFUSED
    is_permanent: bool = False  # the pod is malformed, so trying again cannot help


@dataclass(frozen=True)
class Creation:
    """The result of `CreatePods`. Some pods may have been created before a refusal."""

    is_prepared: bool = False  # everything exists that the pods need
    pods: tuple[Pod, ...] = ()
    refusal: Refusal | None = None
