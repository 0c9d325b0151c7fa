"""The names, labels and token that tie a job's objects to it."""

import hashlib
import hmac

from rankwise_operator.api.base import API_VERSION, GROUP, KIND, Manifest
from rankwise_operator.api.job import TrainingJob

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/job-uid"
NODE_LABEL = f"{GROUP}/node-index"
INCARNATION_LABEL = f"{GROUP}/incarnation"

POLICY_ANNOTATION = f"{GROUP}/policy"
HANDOVER_ANNOTATION = f"{GROUP}/handover"
FALSE_STARTS_ANNOTATION = f"{GROUP}/false-starts"
AVOIDANCE_ANNOTATION = f"{GROUP}/avoids"
GIVEN_UP_ANNOTATION = f"{GROUP}/given-up"


def uid(job: TrainingJob) -> str:
    """A job that is only being rendered has none yet."""
    return job.metadata.uid or "00000000-0000-0000-0000-000000000000"


def fingerprint(job: TrainingJob) -> str:
    return hashlib.sha256(uid(job).encode()).hexdigest()[:5]


def stem(job: TrainingJob) -> str:
    """The name of the Service, ConfigMap and Secret, and the start of each pod's.

    It is a legal Service name for any job. The fingerprint keeps it clear of the user's own
    objects, and of an earlier job of the same name whose pods are still terminating.
    """
    name = job.metadata.name.replace(".", "-")
    name = name if name[0].isalpha() else f"job-{name}"
    return f"{name[:44].rstrip('-')}-{fingerprint(job)}"


def pod_name(job: TrainingJob, node: int, incarnation: int) -> str:
    return f"{stem(job)}-{node}-{incarnation}"


def pod_labels(job: TrainingJob, node: int, incarnation: int) -> dict[str, str]:
    return {UID_LABEL: uid(job), NODE_LABEL: str(node), INCARNATION_LABEL: str(incarnation)}


def metadata(job: TrainingJob, name: str) -> Manifest:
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
    """Derived, so that the operator never has to read a Secret."""
    return hmac.new(key, uid(job).encode(), "sha256").hexdigest()
