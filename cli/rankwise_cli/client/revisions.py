"""Gives a job its next revision, with new code or without, and waits for that to run.

The edit of the spec is the one step that changes anything. The code is uploaded before it, both to
Secrets, for pods that are made later, and to the coordinator, for those that are running.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rankwise.protocol.revisions import Revision
from rankwise_cli.client import code_secrets, coordinator, shipment
from rankwise_cli.client.code import Archive
from rankwise_cli.client.logs import latest_pods
from rankwise_cli.errors import ClusterError, InputError
from rankwise_operator.api.base import KIND, Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.status import SUSPENDED, WaitingReason
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import code as planned_code

if TYPE_CHECKING:
    from rankwise_cli.client.jobs import Client

# How long to try to reach a job's coordinator, which may be starting or moving.
REACH_SECONDS = 20
POLL_SECONDS = 0.5
_LARGE_BYTES = 2**20  # an upload from this size may take long enough to look like a hang


@dataclass(frozen=True)
class Revised:
    """The result of `Client.sync` and `Client.restart`."""

    revision: int
    attempt: int | None = None  # that has started with it, if one has
    message: str = ""  # if none has, why not
    conflicts: tuple[str, ...] = ()  # says which new files the job has not taken, and why


def revise(
    client: "Client",
    job: TrainingJob,
    code: Archive | None,
    timeout: float,
    on_wait: Callable[[str], None],
) -> Revised:
    pods = client.pods(job)
    check(job, pods, code)
    number = (job.spec.revision or 0) + 1
    changes: Manifest = {"metadata": {}, "spec": {"revision": number}}
    parts: dict[str, bytes] = {}
    if code:
        changes["metadata"]["annotations"] = shipment.annotations(job, code)
        if code.digest != job.spec.code.digest:
            parts = code_secrets.named_parts(job.metadata.name, code)
            changes["spec"]["code"] = {"secrets": list(parts), "digest": code.digest}
    if code and len(code.data) >= _LARGE_BYTES:
        on_wait(f"uploading {len(code.data) / 2**20:.1f} MiB of code")
    with contextlib.ExitStack() as on_error:
        on_error.callback(code_secrets.delete, client.api, job, parts)
        code_secrets.upload(client.api, job, parts, number)
        latest = _hand_over(client, job, pods, code) if code else job
        on_error.pop_all()  # an edit whose answer gets lost may have been made all the same
    while not _edit(client, latest, changes):
        latest, placement = _reread(client, job), _placement(latest)
        if code and _placement(latest) != placement:
            latest = _hand_over(client, latest, client.pods(latest), code)
    revision = Revision(number, code.digest if code else job.spec.code.digest)
    try:
        result = _wait(client, latest, pods, revision, code, timeout, on_wait)
    except ClusterError as error:
        if error.may_pass:
            error.add_note(f"{job.metadata.name} has been given revision {number} all the same")
        raise
    if parts:
        # A kubelet stops passing edits to a pod that lacks a Secret. And the operator may have
        # been making a pod from the former spec.
        live = (pod for pod in client.pods(job) if pod.holds_resources)
        mounted = (planned_code.mounted_secrets(pod.manifest) for pod in live)
        code_secrets.delete_older(client.api, job, number, {*job.spec.code.secrets}.union(*mounted))
    return result


def check(job: TrainingJob, pods: list[Pod], code: Archive | None) -> None:
    """Raises InputError unless the job can take a revision with this code."""
    name = job.metadata.name
    _check_unfinished(job)
    if job.status.waiting_reason == WaitingReason.AWAITING_FETCH and not job.status.hold:
        raise InputError(
            f"{name} has succeeded, and keeps its pods only until its files are fetched"
        )
    if not code and job.spec.suspend:
        raise InputError(f"{name} is suspended; `rankwise resume {name}` starts its ranks")
    current = [] if job.spec.suspend else latest_pods(job, pods).values()
    if not all(planned_code.takes_revisions(pod.manifest) for pod in current):
        raise InputError(
            f"the pods of {name} run the worker of an earlier release; suspend the job and resume "
            "it to give it new ones"
        )
    if code and not job.spec.code.secrets:
        raise InputError(
            f"{name} was started without shipped code; use `rankwise restart`, or "
            "`rankwise run --replace`"
        )
    if code and (missing := set(shipment.recorded(job).named_files).difference(code.files)):
        raise InputError(
            f"the command of {name} names {min(missing)}, which this folder would not ship; "
            "run this in the folder that the job came from"
        )


def _check_unfinished(job: TrainingJob) -> None:
    if job.status.is_final:
        hold = "raise" if job.spec.failure_policy.hold_seconds else "add"
        raise InputError(
            f"{job.metadata.name} has {job.status.phase.lower()} already; run it again with "
            f"`rankwise run --replace`, and {hold} --hold to keep its pods after a failure"
        )


def _hand_over(client: "Client", job: TrainingJob, pods: list[Pod], code: Archive) -> TrainingJob:
    """Gives the code to the coordinator, unless the job is suspended. Returns the job as it is."""
    deadline = time.monotonic() + REACH_SECONDS
    while not _is_suspended(job):
        try:
            coordinator.upload(client, job, latest_pods(job, pods), code)
            break
        except coordinator.Unreachable as error:
            if time.monotonic() >= deadline:
                raise ClusterError(
                    f"cannot give the code to {job.metadata.name}, which is {job.status.phase}: "
                    f"{error}. Nothing has changed; try again once it runs, or suspend it first"
                ) from None
        time.sleep(POLL_SECONDS)
        job = _reread(client, job)
        pods = client.pods(job)
    return job


def _edit(client: "Client", job: TrainingJob, changes: Manifest) -> bool:
    """Returns False, and changes nothing, if the job is no longer as given."""
    version = {"resourceVersion": job.manifest()["metadata"]["resourceVersion"]}
    patch = changes | {"metadata": changes["metadata"] | version}
    where = path(KIND, client.namespace, job.metadata.name)
    try:
        # Strict, since an older CRD would silently drop the fields that it does not know.
        client.api.call("PATCH", where, patch, fieldValidation="Strict")
    except ClusterError as error:
        if error.status != 409:
            raise
        return False
    return True


def _reread(client: "Client", job: TrainingJob) -> TrainingJob:
    latest, name = client.status(job.metadata.name), job.metadata.name
    if (latest.metadata.uid, latest.spec.revision) != (job.metadata.uid, job.spec.revision):
        raise ClusterError(f"another command has just changed {name}; try again", 409)
    _check_unfinished(latest)
    return latest


def _wait(
    client: "Client",
    job: TrainingJob,
    pods: list[Pod],
    revision: Revision,
    code: Archive | None,
    timeout: float,
    on_wait: Callable[[str], None],
) -> Revised:
    """Tells the coordinator of the revision, which is quicker than the operator, until it runs."""
    deadline, number, uid = time.monotonic() + timeout, revision.number, job.metadata.uid
    while job.metadata.uid == uid and not (job.spec.suspend or job.status.is_final):
        current = latest_pods(job, pods)
        try:
            state = coordinator.request_revision(client, job, current, revision)
            if state.attempt is not None:
                return Revised(number, state.attempt, conflicts=state.conflicts)
            if state.has_failed:
                raise ClusterError(f"{state.message}; mend that, and sync again", 422)
            if state.lacks_code and code:
                coordinator.upload(client, job, current, code)
            message = state.message
        except coordinator.Unreachable as error:
            message = f"{error}; the job is {job.status.phase}"
            time.sleep(POLL_SECONDS)
        if time.monotonic() >= deadline:
            return Revised(number, None, message)
        on_wait(message)
        job = client.status(job.metadata.name)
        pods = client.pods(job)
        if (job.status.revision or 0) >= number:
            return Revised(number, job.status.attempt)
    if job.spec.suspend and not job.status.is_final:
        return Revised(number, None, "it gets that when it is resumed")
    raise ClusterError(f"{job.metadata.name} has ended before revision {number} could start", 410)


def _is_suspended(job: TrainingJob) -> bool:
    return job.spec.suspend and job.status.phase == SUSPENDED


def _placement(job: TrainingJob) -> tuple[int, bool]:
    """It changes whenever the job may have pods that no coordinator of the present ones knows."""
    return job.status.placed.number, _is_suspended(job)
