"""The names, labels and token that tie a job's objects to it."""

import hashlib
import hmac

from rankwise_operator.api.base import API_VERSION, GROUP, KIND, Manifest
from rankwise_operator.api.job import TrainingJob

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/job-uid"
NODE_LABEL = f"{GROUP}/node-index"
INCARNATION_LABEL = f"{GROUP}/incarnation"
PLACEMENT_LABEL = f"{GROUP}/placement"

POLICY_ANNOTATION = f"{GROUP}/policy"
HANDOVER_ANNOTATION = f"{GROUP}/handover"
FAILED_STARTS_ANNOTATION = f"{GROUP}/false-starts"
AVOIDANCE_ANNOTATION = f"{GROUP}/avoids"
GIVEN_UP_ANNOTATION = f"{GROUP}/given-up"
ENDED_ANNOTATION = f"{GROUP}/ended-at"
GANG_ANNOTATION = f"{GROUP}/gang"

# Keeps a deleted pod until the operator has read how it ended.
POD_FINALIZER = f"{GROUP}/record-outcome"


def uid(job: TrainingJob) -> str:
    """The job's UID, or a placeholder for a job that is only being rendered."""
    return job.metadata.uid or "00000000-0000-0000-0000-000000000000"


def base_name(job: TrainingJob) -> str:
    """The name of this placement's Service, ConfigMap and group, and the start of each pod's."""
    return base_name_of(job.metadata.name, uid(job), job.status.placed.number)


def lasting_name(job: TrainingJob) -> str:
    """The name of the Secret and the NetworkPolicy, which serve all of the job's placements."""
    return base_name_of(job.metadata.name, uid(job), 0)


def fingerprint(job: TrainingJob) -> str:
    """Five hex digits that differ between jobs, and between one job's placements."""
    return base_name(job).rpartition("-")[2]


def base_name_of(name: str, job_uid: str, placement: int) -> str:
    """A legal Service name for any job.

    The fingerprint keeps it clear of the user's own objects, and of an earlier job or placement
    whose pods are still terminating.
    """
    name = name.replace(".", "-")
    name = name if name[0].isalpha() else f"job-{name}"
    digest = hashlib.sha256(f"{job_uid}{placement or ''}".encode()).hexdigest()
    return f"{name[:44].rstrip('-')}-{digest[:5]}"


def pod_name(job: TrainingJob, node: int, incarnation: int) -> str:
    return f"{base_name(job)}-{node}-{incarnation}"


def index_in(pod: str) -> int:
    """The index in a pod's name."""
    return int(pod.split("-")[-2])


def selector(job: TrainingJob) -> str:
    """The label selector of all of the job's pods."""
    return f"{UID_LABEL}={uid(job)}"


def pod_labels(job: TrainingJob, node: int, incarnation: int) -> dict[str, str]:
    """The labels that select exactly one pod."""
    return {
        UID_LABEL: uid(job),
        PLACEMENT_LABEL: str(job.status.placed.number),
        NODE_LABEL: str(node),
        INCARNATION_LABEL: str(incarnation),
    }


def metadata(job: TrainingJob, name: str) -> Manifest:
    """The metadata of an object that belongs to the job, and is deleted with it."""
    result: Manifest = {"name": name, "labels": {JOB_LABEL: job.metadata.name, UID_LABEL: uid(job)}}
    if job.metadata.namespace:
        result["namespace"] = job.metadata.namespace
    if job.metadata.uid:
        owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.metadata.name}
        result["ownerReferences"] = [
            {**owner, "uid": job.metadata.uid, "controller": True, "blockOwnerDeletion": True}
        ]
    return result


def token(job: TrainingJob, key: bytes) -> str:
    """The secret that the job's agents and its observers share.

    It is derived from the operator's key, so that the operator never has to read a Secret.
    """
    return hmac.new(key, uid(job).encode(), "sha256").hexdigest()
