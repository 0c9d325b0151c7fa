"""Asks the cluster whether it would run a job in another's place, and changes nothing."""

from collections.abc import Iterator
from http import HTTPStatus
from typing import TYPE_CHECKING

from rankwise_cli.client.code import Archive
from rankwise_cli.errors import ClusterError, InputError
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.pod import trainer
from rankwise_operator.plan import objects
from rankwise_operator.plan.template import pod_template

if TYPE_CHECKING:
    from rankwise_cli.client.jobs import Client


def check(client: "Client", old: TrainingJob, new: TrainingJob, code: Archive | None) -> None:
    """Raises the error that the new job would meet, for its spec, its code or its pods."""
    try:
        client.submit(new, code, dry_run=True)
    except ClusterError as error:
        if not is_for_want_of_room(error):
            raise
    secret = {"metadata": {"generateName": "rankwise-"}}
    if code and (refusal := _dry_run(client, "Secret", secret)):
        raise refusal
    pod = _pod(new)
    # Only the operator knows a job's profile, which may be what makes a pod acceptable. So a
    # refusal counts only if there is no profile, or if the old job's pod passes without its own.
    if (refusal := _dry_run(client, "Pod", pod)) and _is_conclusive(client, old, new, refusal):
        raise ClusterError(f"the new job's pods would be refused: {refusal}", refusal.status)
    for kind, name, key in dict.fromkeys(_needed_objects(pod)):
        _check_exists(client, kind, name, key)


def is_for_want_of_room(error: ClusterError) -> bool:
    """Whether the old job may be all that is in the way, with its name or its share of a quota.

    The API server looks at those last, so the request has passed every other check.
    """
    return error.status == HTTPStatus.CONFLICT or "exceeded quota" in str(error)


def _pod(job: TrainingJob) -> Manifest:
    pod = objects.pod(job, pod_template(job, "coordinator"), objects.NewPod(0))
    for field in ("ownerReferences", "finalizers"):
        pod["metadata"].pop(field, None)
    return pod


def _dry_run(client: "Client", kind: str, manifest: Manifest) -> ClusterError | None:
    where = path(kind, client.namespace)
    try:
        client.api.call("POST", where, manifest, dryRun="All", fieldValidation="Strict")
    except ClusterError as error:
        return None if is_for_want_of_room(error) else error
    return None


def _is_conclusive(
    client: "Client", old: TrainingJob, new: TrainingJob, refusal: ClusterError
) -> bool:
    if " cannot create " in str(refusal):  # it is the operator that needs this right
        return False
    if new.spec.profile == "" or "unknown field" in str(refusal):
        return True
    may_be_profiles_volume = "Not found" in str(refusal)
    if new.spec.profile != old.spec.profile or may_be_profiles_volume:
        return False
    return _dry_run(client, "Pod", _pod(old)) is None


def _needed_objects(pod: Manifest) -> Iterator[tuple[str, str, str | None]]:
    """The claims and Secrets that `--volume` and `--secret` name, each with a key if it has one."""
    for volume in pod["spec"]["volumes"]:
        if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
            yield "PersistentVolumeClaim", claim, None
    container = trainer(pod)
    references = [source.get("secretRef") for source in container.get("envFrom", [])]
    references += [entry.get("valueFrom", {}).get("secretKeyRef") for entry in container["env"]]
    for reference in filter(None, references):
        if reference.get("name") and not reference.get("optional"):
            yield "Secret", reference["name"], reference.get("key")


def _check_exists(client: "Client", kind: str, name: str, key: str | None) -> None:
    try:
        found = client.api.call("GET", path(kind, client.namespace, name))
    except ClusterError as error:
        if error.status == HTTPStatus.FORBIDDEN:  # a pod can use what its user may not read
            return
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        raise InputError(
            f"the new job needs the {kind} {name}, which the namespace {client.namespace} lacks; "
            "create it, or correct its name"
        ) from None
    if key and key not in found.get("data", {}):
        raise InputError(
            f"the new job needs the key {key} of the Secret {name}, which has none such"
        )
