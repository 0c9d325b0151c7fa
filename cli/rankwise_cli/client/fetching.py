"""Brings files home from all nodes of a job whose pods wait for that, for `spec.fetchSeconds`."""

import contextlib
import functools
import os
import posixpath
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise.access.archive import TOP
from rankwise.protocol.outputs import node_folder
from rankwise_cli.client import nodes, size, transfer
from rankwise_cli.client.transfer import Copy, Missing
from rankwise_cli.errors import ClusterError, InputError
from rankwise_operator.api.base import KIND
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path as api_path
from rankwise_operator.api.status import WaitingReason

if TYPE_CHECKING:
    from rankwise_cli.client.jobs import Client

_TRIES, _RETRY_SECONDS = 5, 1.0
Digests = Mapping[str, str | None]


def is_awaited(job: TrainingJob) -> bool:
    return job.status.waiting_reason == WaitingReason.AWAITING_FETCH and not job.status.is_final


def local_name(job: TrainingJob, path: str) -> str:
    """Where a path goes locally: the same relative path, or else its last part.

    The whole working folder gets the job's name, since it holds the code as that was shipped.
    """
    normal = posixpath.normpath(path)
    name = posixpath.basename(normal) if normal.startswith(("/", "../")) else normal
    return job.metadata.name if name in ("", ".", "..") else name


def fetch_all(client: "Client", job: TrainingJob, paths: Sequence[str], folder: Path) -> list[Copy]:
    """Waits for the job's last attempt, copies the paths, and lets the job end if all came."""
    name = job.metadata.name
    if not job.spec.fetch_seconds:
        raise InputError(f"{name} has no fetchSeconds, so its pods will not wait; set that field")
    if not (awaited := next(filter(is_awaited, client.changes(job)), None)):
        raise InputError(f"{name} has ended without waiting for its files to be fetched")
    with keeping_pods(client, awaited):
        copies = [copy for path in paths for copy in fetch(client, awaited, path, folder)]
    release(client, job)
    return copies


def fetch(client: "Client", job: TrainingJob, path: str, folder: Path) -> list[Copy]:
    """Copies one path from every node that has it. It never overwrites a file that differs."""
    for _ in range(_TRIES - 1):
        try:
            return _fetch(client, job, path, folder)
        except ClusterError as error:
            if not error.may_pass:
                raise
            _wait_out_outage(client, job)
    return _fetch(client, job, path, folder)


def _wait_out_outage(client: "Client", job: TrainingJob) -> None:
    """Returns once the cluster answers. Raises if it has not by the time that the pods end."""
    deadline = time.monotonic() + (job.spec.fetch_seconds or 0)
    while True:
        time.sleep(_RETRY_SECONDS)
        try:
            client.status(job.metadata.name)
            return
        except ClusterError as error:
            if not error.may_pass or time.monotonic() > deadline:
                raise


def _fetch(client: "Client", job: TrainingJob, path: str, folder: Path) -> list[Copy]:
    pods, lost = {}, []
    listed = client.pods(job)
    for node in range(size.assignment(job).nodes):
        try:
            pods[node] = nodes.running_pod(job, listed, node)
        except nodes.NotRunning:
            lost.append(f"node {node} has lost its pod, and with it its files")
    if not pods:
        raise InputError(f"{job.metadata.name} has no running pod")
    source = posixpath.join(nodes.working_folder(job, next(iter(pods.values()))), path)
    where = {node: nodes.api_path(job, pod) for node, pod in pods.items()}
    receive = functools.partial(transfer.receive, client.api, sources=[source], keep_old=True)

    def digests(pod: str) -> Digests:
        with contextlib.suppress(Missing):
            return transfer.digests(client.api, pod, source)
        return {}

    plan: list[tuple[int, bool, list[str] | None]] = [(min(pods), False, None)]
    if len(pods) > 1:
        with ThreadPoolExecutor(16) as pool:
            plan = list(merge(dict(zip(where, pool.map(digests, where.values()), strict=True))))
    if not plan:
        raise Missing(f"there is no {source} on any node")
    copies = []
    for node, is_apart, only in plan:
        place = folder / node_folder(node) if is_apart else folder
        # Links on the way are followed, since the user has named them.
        target = Path(os.path.realpath(place / local_name(job, path)))
        copy = receive(where[node], target=target, only=only)
        copies.append(replace(copy, source=f"{path} of node {node}", notes=(*copy.notes, *lost)))
        lost = []
    return copies


def merge(listings: Mapping[int, Digests]) -> Iterator[tuple[int, bool, list[str]]]:
    """Yields a node, whether to keep its files apart, and which names to copy from it.

    Each name comes from the first node that has it. Another node's file of that name is kept apart
    if it differs, as is all that is below a name that is a folder on only one of them.
    """
    taken: dict[str, str | None] = {}
    for node, listing in listings.items():
        new, apart = set(), set()
        for name, digest in listing.items():  # a folder comes before what is in it
            if posixpath.dirname(name) in apart or taken.get(name, digest) != digest:
                apart.add(name)
            elif name not in taken:
                new.add(name)
                taken[name] = digest
        for is_apart, names in (False, new), (True, apart):
            if names:
                folders = {str(parent) for name in names for parent in Path(name).parents[:-1]}
                yield node, is_apart, sorted({TOP, *folders, *names})


@contextlib.contextmanager
def keeping_pods(client: "Client", job: TrainingJob) -> Iterator[None]:
    """Raises `fetchSeconds` by the time that passes, for as long as the block lasts."""
    seconds, began, is_done = job.spec.fetch_seconds or 0, time.monotonic(), threading.Event()

    def extend() -> None:
        while seconds and not is_done.wait(seconds / 10):
            with contextlib.suppress(ClusterError):
                _set_seconds(client, job, seconds + round(time.monotonic() - began))

    thread = threading.Thread(target=extend, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()  # or it could set the field again after `release`


def release(client: "Client", job: TrainingJob) -> None:
    """Lets the pods end without waiting. If that fails, they do so when their time is up."""
    with contextlib.suppress(ClusterError):
        _set_seconds(client, job, None)


def _set_seconds(client: "Client", job: TrainingJob, seconds: int | None) -> None:
    # The UID makes this fail if another job has taken the name.
    patch = {"metadata": {"uid": job.metadata.uid}, "spec": {"fetchSeconds": seconds}}
    client.api.call("PATCH", api_path(KIND, client.namespace, job.metadata.name), patch)
