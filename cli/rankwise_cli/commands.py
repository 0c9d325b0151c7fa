"""The commands that look at a cluster's jobs. Each gathers data, then prints it or its view."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence

from rankwise.protocol.queries import NodeView, Query, Stack, Trend, grouped
from rankwise_cli.client import Client, live
from rankwise_cli.client.jobs import OUTAGE_SECONDS
from rankwise_cli.client.logs import MAX_FOLLOWED, latest_pods
from rankwise_cli.messages import ClusterError, InputError, say
from rankwise_cli.options import Format
from rankwise_cli.views import listing, reasons, terminal
from rankwise_cli.views import stacks as stack_view
from rankwise_cli.views import status as status_view
from rankwise_cli.views.snapshot import Snapshot
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.status import STALLED, is_true

WATCH_SECONDS = 2.0


def list_jobs(client: Client, everywhere: bool, output: Format | None) -> None:
    jobs = client.jobs(everywhere, on_unreadable=say)
    if output:
        items = [job.manifest() for job in jobs]
        terminal.dump({"apiVersion": "v1", "kind": "List", "items": items}, output)
    elif jobs:
        terminal.show(listing.view(jobs, everywhere, time.time(), terminal.console().width))
    else:
        say("no jobs" if everywhere else f"no jobs in the namespace {client.namespace}")


def status(client: Client, name: str, watch: bool, output: Format | None) -> None:
    snapshots = itertools.islice(_snapshots(client, name), None if watch else 1)
    if output:
        for number, snapshot in enumerate(snapshots):
            terminal.dump(snapshot.data(), output, is_first=not number)
    elif watch:
        terminal.animate(status_view.view(it, time.time()) for it in snapshots)
    else:
        terminal.show(status_view.view(next(snapshots), time.time()))


def logs(
    client: Client,
    name: str,
    follow: bool,
    ranks: Sequence[int],
    attempt: int | None,
    tail: int | None,
    timestamps: bool,
) -> None:
    job = client.status(name)
    if follow and not ranks:
        note_limit(job)
    if job.status.attempt is None and not job.status.is_final:
        say(f"{name} has not started: {job.status.message or 'no operator has seen it yet'}")
    line = None
    for line in client.logs(job, follow, ranks, attempt, tail):
        stamp = f"{line.time:%Y-%m-%dT%H:%M:%S.%fZ} " if timestamps else ""
        print(stamp + line.text, flush=follow)
    if not line and tail != 0 and job.status.attempt is not None:
        say("no such output; a pod's log goes with the pod, as when the job is suspended")


def note_limit(job: TrainingJob) -> None:
    if job.spec.nodes > MAX_FOLLOWED:
        say(f"following the first {MAX_FOLLOWED} nodes; `logs --rank` reaches the others")


def why(client: Client, name: str, output: Format | None) -> None:
    job, found = client.status(name), []
    if is_true(job.status, STALLED):
        with contextlib.suppress(live.Unreachable):
            found = _stacks(client, job)
    answer = reasons.explain(job, found, lambda *words: terminal.invocation(client, *words))
    terminal.dump(answer.data(), output) if output else terminal.show(reasons.view(answer))


def stacks(client: Client, name: str, output: Format | None) -> None:
    job = client.status(name)
    try:
        if not (found := _stacks(client, job)):
            raise live.Unreachable("no rank is running")
    except live.Unreachable as error:
        remedy = terminal.invocation(client, "why", name)
        raise InputError(
            f"no stacks of {name}, which is {job.status.phase}: {error}; try `{remedy}`"
        ) from None
    if output:
        terminal.dump({"stacks": [dataclasses.asdict(it) for it in found]}, output)
    else:
        terminal.show(stack_view.view(found, job.spec.world_size))


def _stacks(client: Client, job: TrainingJob) -> list[Stack]:
    first = latest_pods(job, client.pods(job)).get(0)
    answers = live.ask(client, job, first, Query(wants_stacks=True))
    return grouped(it for it in answers if isinstance(it, Stack))


def _snapshots(client: Client, name: str) -> Iterator[Snapshot]:
    answered = -math.inf
    while True:
        began = time.monotonic()
        try:
            snapshot = _snapshot(client, client.status(name))
        except ClusterError as error:
            if not error.may_pass or began - answered > OUTAGE_SECONDS:
                raise
        else:
            answered = time.monotonic()
            yield snapshot
            if snapshot.job.status.is_final:
                return
        # A large job's takes long, and its coordinator and API server have other things to do.
        time.sleep(max(WATCH_SECONDS, 2 * (time.monotonic() - began)))


def _snapshot(client: Client, job: TrainingJob) -> Snapshot:
    pods = latest_pods(job, client.pods(job))
    if job.status.is_final or not (0 in pods and pods[0].is_running):
        return Snapshot(job, pods)
    try:
        answers = live.ask(client, job, pods[0], Query())
    except live.Unreachable as error:
        return Snapshot(job, pods, unreachable=str(error))
    views = {it.node: it for it in answers if isinstance(it, NodeView)}
    return Snapshot(
        job, pods, views, next((it for it in answers if isinstance(it, Trend)), Trend())
    )
