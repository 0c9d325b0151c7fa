"""Submits, reads, follows, scales, suspends and deletes jobs on a cluster."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from rankwise_cli.client import (
    code_secrets,
    copying,
    fetching,
    replacing,
    revisions,
    scaling,
    shell,
    shipment,
    size,
    waiting,
    watching,
)
from rankwise_cli.client.api import READ_SECONDS, Api, NotInstalled
from rankwise_cli.client.code import Archive
from rankwise_cli.client.forwarding import Forwarder
from rankwise_cli.client.kubeconfig import log_in
from rankwise_cli.client.log_lines import Filter, Line
from rankwise_cli.client.logs import Logs
from rankwise_cli.client.nodes import running_pod
from rankwise_cli.client.revisions import Revised
from rankwise_cli.client.transfer import Copy
from rankwise_cli.errors import ClusterError, InputError
from rankwise_cli.manifests import labels
from rankwise_cli.manifests.validation import as_written, validate
from rankwise_operator.api import problems
from rankwise_operator.api.base import DNS_NAME, KIND, Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.decide.pods import Pod, owned
from rankwise_operator.plan import names

# How long waiting and following keep trying while the API server does not answer.
OUTAGE_SECONDS = 120
# How long `sync` and `restart` wait for the ranks to start.
START_SECONDS = 120


class Client:
    """Works with the jobs of one namespace. Each argument defaults as it does in kubectl.

    `flags` holds the arguments that were given, as command-line flags, for suggested commands.
    """

    def __init__(
        self,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | None = None,
    ) -> None:
        login = log_in(kubeconfig, context)
        self.api, self.namespace = Api(login), _checked(namespace or login.namespace, "namespace")
        given = {"-n": namespace, "--context": context, "--kubeconfig": kubeconfig}
        self.flags = [word for flag in given.items() if flag[1] for word in map(str, flag)]

    def submit(
        self,
        job: TrainingJob | Mapping[str, Any],
        code: Archive | None = None,
        dry_run: bool = False,
    ) -> TrainingJob:
        """Creates the job, with `code` in Secrets that are deleted along with it.

        With `dry_run`, the API server checks the job, and creates nothing.
        """
        job = job if isinstance(job, TrainingJob) else validate(dict(job), "the job")
        name, namespace = job.metadata.name, job.metadata.namespace or self.namespace
        if namespace != self.namespace:
            raise InputError(
                f"{name} is for the namespace {namespace}, not {self.namespace}; "
                "change or remove its metadata.namespace"
            )
        manifest, parts = as_written(job), code_secrets.named_parts(name, code) if code else {}
        if code:
            manifest["spec"]["code"] = {"secrets": list(parts)}
            record = shipment.annotations(job, code)
            manifest["metadata"]["annotations"] = (job.metadata.annotations or {}) | record
        elif any(map(code_secrets.is_ours, job.spec.code.secrets)):
            raise InputError("spec.code is another job's, and goes with that; ship it with --code")
        # The job comes first, so that no Secret is ever without its owner.
        query = {"fieldValidation": "Strict", "dryRun": "All" if dry_run else None}
        try:
            created = self.api.call("POST", self._path(), manifest, **query)
        except ClusterError as error:
            if error.status != 409:
                raise
            remedy = f"give another --name, add --replace, or `rankwise delete {name}` first"
            raise ClusterError(f"there is a job {name} already; {remedy}", 409) from None
        job = _read(created)
        if dry_run:
            return job
        try:
            code_secrets.upload(self.api, job, parts, job.spec.revision or 0)
        except BaseException as error:
            try:
                self.delete(name)
            except ClusterError:
                error.add_note(
                    f"{name} is left in the namespace {namespace} without its code, and holds its "
                    f"GPUs; end it with `rankwise delete {name}`"
                )
            raise
        return job

    def replace(
        self,
        job: TrainingJob | Mapping[str, Any],
        code: Archive | None = None,
        resume: bool = False,
        on_progress: Callable[[str], None] = lambda _: None,
        dry_run: bool = False,
    ) -> TrainingJob:
        """Like `submit`, but first stops any job of that name gracefully, and deletes it.

        With `resume`, the new job takes over its checkpoints and outputs. With `dry_run`, this only
        makes the checks, and returns the job that it would submit.
        """
        job = job if isinstance(job, TrainingJob) else validate(dict(job), "the job")
        return replacing.Replacement(self, job, code, resume, on_progress).run(dry_run)

    def status(self, name: str) -> TrainingJob:
        """The job as it is now, with its `status`."""
        return _read(self._call("GET", name))

    def jobs(
        self,
        everywhere: bool = False,
        on_unreadable: Callable[[str], None] = lambda _: None,
        selector: str | None = None,
    ) -> list[TrainingJob]:
        """Lists this namespace's jobs, or with `everywhere` those of all namespaces.

        A job that cannot be parsed is left out, and `on_unreadable` is told why. `selector` is a
        label selector, such as `sweep=lr`.
        """
        found, where = [], path(KIND, None if everywhere else self.namespace)
        wanted = None if selector is None else labels.selector(selector)
        for stored in self.api.items(where, labelSelector=wanted):
            try:
                found.append(_read(stored))
            except InputError as error:
                on_unreadable(str(error))
        return found

    def wait(self, job: str | TrainingJob, timeout: float = math.inf) -> TrainingJob:
        """Returns the job once it has finished, or raises TimeoutError after `timeout` seconds."""
        return next(latest for latest in self.changes(job, timeout) if latest.status.is_final)

    def wait_all(
        self,
        jobs: Collection[str | TrainingJob],
        timeout: float = math.inf,
        until_held: bool = False,
        on_change: waiting.OnChange = lambda *_: None,
    ) -> waiting.Latest:
        """Like `wait`, for several jobs. Returns each by its name, or None if it was deleted.

        With `until_held`, the wait for a job also ends if it is held.
        """
        found = [self.status(job) if isinstance(job, str) else job for job in jobs]
        return waiting.wait_for_all(
            found, lambda job: self.changes(job, timeout), until_held, on_change
        )

    def changes(self, job: str | TrainingJob, timeout: float = math.inf) -> Iterator[TrainingJob]:
        """Yields the job as it is now, and again after each change, until it has finished."""
        job, answered = self.status(job) if isinstance(job, str) else job, time.monotonic()
        deadline = answered + timeout
        yield job
        while not job.status.is_final:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(
                    f"{job.metadata.name} is still {job.status.phase}: {job.status.message}"
                )
            try:
                for job in self._watch(job, math.ceil(min(left, READ_SECONDS / 2))):  # noqa: B020
                    answered = time.monotonic()
                    yield job
                    if job.status.is_final:
                        return
            except ClusterError as error:
                if not error.may_pass or time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
                time.sleep(1)

    def logs(
        self,
        job: str | TrainingJob,
        follow: bool = False,
        ranks: Collection[int] = (),
        attempt: int | None = None,
        tail: int | None = None,
        on_status: Callable[[TrainingJob], None] = lambda _: None,
        nodes: Collection[int] = (),
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> Iterator[Line]:
        """Yields the log lines of all pods, or of these ranks and nodes and this attempt.

        With `follow`, it goes on until the job has finished, and calls `on_status` with the job
        about once a second or more. It tells `on_wait` if the job's `outputPath` is slow to reach.
        """
        changes = self.changes(job)
        found = next(changes)
        name = found.metadata.name
        most = size.most_nodes(found)
        for kind, given, limit in ("ranks", ranks, most * found.spec.procs), ("nodes", nodes, most):
            if beyond := [number for number in given if not 0 <= number < limit]:
                raise InputError(f"{name} has {kind} 0 to {limit - 1}, not {beyond[0]}")
        if (attempt or 0) > (latest := found.status.attempt or 0) and not follow:
            raise InputError(f"the latest attempt of {name} is {latest}, not {attempt}")
        wanted = Filter(tuple(ranks), attempt, tuple(nodes))
        logs = Logs(self.api, found, wanted, lambda: self.pods(found))
        yield from logs.so_far(tail, on_wait)
        if follow:
            yield from logs.follow(changes, on_status)

    def pods(self, job: TrainingJob) -> list[Pod]:
        """The job's pods of every placement, with each index's oldest first."""
        selector = f"{names.UID_LABEL}={names.uid(job)}"
        listed = self.api.items(path("Pod", self.namespace), labelSelector=selector)
        return sorted(owned(listed, names.uid(job)), key=lambda pod: pod.placement)

    def shell(
        self,
        name: str,
        command: Sequence[str] = (),
        node: int = 0,
        stdin: BinaryIO | None = None,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
    ) -> int:
        """Runs a command, or else a shell, in the job's working folder, and returns its exit code.

        By default it has no input, and prints to this program's output. `stdin` needs a descriptor.
        """
        job, streams = self.status(name), (stdout or sys.stdout.buffer, stderr or sys.stderr.buffer)
        pod = running_pod(job, self.pods(job), node)
        return shell.run(self.api, job, pod, command, stdin, *streams)

    def port_forward(
        self,
        name: str,
        ports: Mapping[int, int],
        node: int = 0,
        on_change: Callable[[str], None] = lambda _: None,
    ) -> Forwarder:
        """A context manager that forwards each local port to the node's, in whichever pod."""
        return Forwarder(self, self.status(name), ports, node, on_change)

    def download(
        self,
        name: str,
        source: str,
        destination: str | Path = ".",
        node: int = 0,
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> Copy:
        """Copies a file or a folder from the node's pod, or without one from the job's volume."""
        job, local = self.status(name), os.fspath(destination)
        return copying.download(self.api, job, self.pods(job), node, source, local, on_wait)

    def upload(self, name: str, source: str | Path, destination: str = ".", node: int = 0) -> Copy:
        """Copies a file or a folder to the node's pod."""
        job = self.status(name)
        return copying.upload(self.api, job, self.pods(job), node, os.fspath(source), destination)

    def fetch(self, name: str, paths: Sequence[str], folder: str | Path = ".") -> list[Copy]:
        """Waits for the last attempt of a job with `fetchSeconds`, and copies from all nodes."""
        return fetching.fetch_all(self, self.status(name), paths, Path(folder))

    def scale(
        self, name: str, nodes: int, min_nodes: int | None = None, spare_nodes: int | None = None
    ) -> bool:
        """Sets the job's size, and keeps what is not given. Returns whether that changed anything.

        It does not wait for the job to reach that size, which `status.nodes` shows.
        """
        if patch := scaling.changes(self._unfinished(name), nodes, min_nodes, spare_nodes):
            # Strict, since an older CRD would silently drop the fields that it does not know.
            self._call("PATCH", name, {"spec": patch}, fieldValidation="Strict")
        return bool(patch)

    def sync(
        self,
        name: str,
        code: Archive,
        timeout: float = START_SECONDS,
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> Revised:
        """Gives the job this code, and restarts its ranks in their pods. That spends no restart.

        It returns once they have started, or after `timeout` seconds; the job then goes on trying.
        Meanwhile it tells `on_wait` what the job is waiting for.
        """
        return revisions.revise(self, self.status(name), code, timeout, on_wait)

    def restart(
        self,
        name: str,
        timeout: float = START_SECONDS,
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> Revised:
        """Like `sync`, but with the code that the job has."""
        return revisions.revise(self, self.status(name), None, timeout, on_wait)

    def sync_on_save(
        self,
        name: str,
        folder: str | Path = ".",
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        on_note: Callable[[str], None] = lambda _: None,
    ) -> Iterator[Revised]:
        """Syncs whenever the folder differs from the job's code, until the job has ended."""
        return watching.sync_on_save(self, name, folder, include, exclude, on_note)

    def suspend(self, name: str) -> bool:
        """Returns whether that changed anything."""
        return self._set_suspend(name, True)

    def resume(self, name: str) -> bool:
        """Returns whether that changed anything."""
        return self._set_suspend(name, False)

    def delete(self, name: str, uid: str | None = None) -> None:
        """Deletes the job, and with it its pods, their logs and its code.

        With `uid`, it refuses to delete another job that has taken the name since.
        """
        conditions = {"preconditions": {"uid": uid}} if uid else {}
        self._call("DELETE", name, {"propagationPolicy": "Background", **conditions})

    def _unfinished(self, name: str) -> TrainingJob:
        if (job := self.status(name)).status.is_final:
            raise InputError(f"{name} has {job.status.phase.lower()} already; run it as a new job")
        return job

    def _set_suspend(self, name: str, suspend: bool) -> bool:
        if self._unfinished(name).spec.suspend == suspend:
            return False
        self._call("PATCH", name, {"spec": {"suspend": suspend}})
        return True

    def _watch(self, known: TrainingJob, seconds: int) -> Iterator[TrainingJob]:
        """Yields the job and its changes for this many seconds.

        Polling could miss the outcome, since a job's TTL can delete it between two requests.
        """
        name, selector = known.metadata.name, f"metadata.name={known.metadata.name}"
        deleted = ClusterError(f"the job {name} was deleted", 410)
        listed = self.api.call("GET", self._path(), fieldSelector=selector)
        if [item["metadata"]["uid"] for item in listed["items"]] != [known.metadata.uid]:
            raise deleted
        yield _read(listed["items"][0])
        query = {"resourceVersion": listed["metadata"]["resourceVersion"], "watch": True}
        lines = self.api.lines(
            self._path(), fieldSelector=selector, timeoutSeconds=seconds, **query
        )
        for event in map(json.loads, lines):
            if event["type"] == "ERROR":
                raise ClusterError(event["object"]["message"])
            yield _read(event["object"])
            if event["type"] == "DELETED":
                raise deleted

    def _call(self, method: str, name: str, body: Manifest | None = None, **query: object) -> Any:
        try:
            return self.api.call(method, self._path(_checked(name, "job")), body, **query)
        except ClusterError as error:
            if error.status != 404 or isinstance(error, NotInstalled):
                raise
            raise ClusterError(
                f"there is no job {name} in the namespace {self.namespace}; "
                "see `rankwise list`, or name another namespace with -n",
                404,
            ) from None

    def _path(self, name: str = "") -> str:
        return path(KIND, self.namespace, name)


def _checked(name: str, kind: str) -> str:
    """Returns the name if it is a legal one, and so safe to put into a URL."""
    if not re.fullmatch(DNS_NAME, name):
        raise InputError(f"{name!r} is no {kind}'s name; those have a-z, digits, '-' and '.'")
    return name


def _read(stored: Manifest) -> TrainingJob:
    stored["metadata"].pop("managedFields", None)
    try:
        return TrainingJob.model_validate(stored, extra="allow")  # the cluster may be newer
    except ValidationError as error:
        name, problem = stored["metadata"]["name"], problems.describe(error)[0]
        raise InputError(f"cannot read the job {name} ({problem}); see it with kubectl") from None
