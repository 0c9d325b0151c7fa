"""One pass over one job: read what exists, act, write status once, then tell of it."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterable

from pydantic import ValidationError

from rankwise.protocol.messages import Phase, Report
from rankwise.text import one_line
from rankwise_operator.api import problems
from rankwise_operator.api.base import KIND, Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.status import SUSPENDED, Status
from rankwise_operator.controller import removal
from rankwise_operator.controller.creation import Creation, create
from rankwise_operator.controller.events import post_event
from rankwise_operator.controller.kube import Kube, for_each
from rankwise_operator.controller.metrics import JOBS
from rankwise_operator.controller.observers import Observers
from rankwise_operator.controller.queue import Key
from rankwise_operator.controller.watch_audit import WatchAudit
from rankwise_operator.decide import (
    incarnations,
    outcome,
    pending_reasons,
    placements,
    unreachable_pods,
)
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.pods import Pod, current, in_placement, orphaned, owned
from rankwise_operator.decide.replacement import pods_to_create
from rankwise_operator.decide.status import Event
from rankwise_operator.observer import Observer
from rankwise_operator.plan import command, names, objects
from rankwise_operator.plan.cluster_config import ClusterConfig
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.template import overruled

logger = logging.getLogger(__name__)

# Nothing announces a raised quota or a new event.
BLOCKED_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class _Step:
    status: Status
    again_at: float = math.inf
    events: tuple[Event, ...] = ()


class Reconciler:
    def __init__(
        self, kube: Kube, key: bytes, cluster_config: ClusterConfig, audit: WatchAudit
    ) -> None:
        self._kube, self._key, self._cluster_config, self._audit = kube, key, cluster_config, audit
        self._observers = Observers(audit.wake)

    async def reconcile(self, key: Key) -> float:
        """Returns the seconds until the next pass is due."""
        if not key.name:  # somebody's pod has our label, with no value
            return math.inf
        stored = await self._kube.get(path(KIND, *key))
        stored = None if stored and "deletionTimestamp" in stored["metadata"] else stored
        uid, selector = stored and stored["metadata"]["uid"], f"{names.JOB_LABEL}={key.name}"
        listed = await self._kube.pods(key.namespace, selector)
        self._audit.note_read(listed)
        await removal.let_go(self._kube, key.namespace, orphaned(listed, uid or None))
        if not stored:
            self._observers.forget(key)
            JOBS.forget(key)
            return math.inf
        try:
            job = TrainingJob.model_validate(stored)
        except ValidationError as error:
            await self._report_unreadable(key, stored, error)
            return math.inf
        pods = await self._give_up_on_lost(key, job, owned(listed, names.uid(job)))
        now = time.time()
        step = await self._step(key, job, in_placement(job, pods), now)
        if step.status != job.status:
            await self._write_status(key, stored, step.status)
            JOBS.count(key, job.status, step.status)
            for event in (*step.events, *statuses.events(job.status, step.status)):
                await post_event(self._kube, job, event)
        job = job.model_copy(update={"status": step.status})
        JOBS.note(key, job, pods)
        if job.status.is_final:
            self._observers.forget(key)
        return min(step.again_at, await removal.tidy(self._kube, job, pods, now)) - time.time()

    async def _give_up_on_lost(self, key: Key, job: TrainingJob, pods: list[Pod]) -> list[Pod]:
        """The pods, with a mark on those that are to be replaced."""
        latest, marked = current(in_placement(job, pods)), {}
        observer = self._observe(key, job, latest.get(0))
        if not observer or not observer.has_tried or job.status.placed.releasing:
            return pods
        report = observer.report if observer.is_connected else None
        for pod, reason in unreachable_pods.lost(latest, report):
            mark = {"metadata": {"annotations": {names.GIVEN_UP_ANNOTATION: reason}}}
            await self._kube.patch(path("Pod", key.namespace, pod.name), mark)
            marked[pod.name] = Pod(merge(pod.manifest, mark))
        return [marked.get(pod.name, pod) for pod in pods]

    async def _step(self, key: Key, job: TrainingJob, pods: list[Pod], now: float) -> _Step:
        """Each write of status brings another pass."""
        status = job.status
        if status.is_final:
            return _Step(statuses.unchanged(job))
        if status.placed.releasing:
            return await self._release(key, job, pods, now)
        if status.phase == SUSPENDED:
            return _Step(
                (placements.suspended if job.spec.suspend else placements.resume)(job, now)
            )
        return await self._advance(key, job, pods, now)

    async def _release(self, key: Key, job: TrainingJob, pods: list[Pod], now: float) -> _Step:
        status, gone_at = placements.releasing(job, pods, now), placements.gone_at(job, pods)
        # The pods may go along with their group, so what they had to tell is written first.
        if status != job.status or now < gone_at:
            return _Step(status, max(gone_at, now))
        # Node 0 needs no lease, so it trains on for as long as its kubelet has not stopped it.
        observer = self._observe(key, job, current(pods).get(0))
        heard = observer.report if observer and observer.is_connected else None
        if observer and (not observer.has_tried or (heard and heard.phase == Phase.RUNNING)):
            return _Step(status)
        await removal.dissolve(self._kube, job, pods)
        return _Step(placements.released(job, now))

    async def _advance(self, key: Key, job: TrainingJob, pods: list[Pod], now: float) -> _Step:
        observer = self._observe(key, job, current(pods).get(0))
        heard = observer.report if observer else None
        notes = [pod.termination_message for pod in pods if pod.termination_message]
        history = statuses.gather_history(job.status, notes, heard)
        ending = outcome.from_agents(notes, heard, history) or outcome.from_false_starts(job, pods)
        if job.spec.suspend and not ending:
            return _Step(placements.suspend(job, history, now))
        if job.status.incarnations is None and (mistake := command.mistake(job.spec)):
            ending = outcome.from_mistake(mistake)
        if ending:
            return _Step(statuses.ended(job, ending, history, now))
        if observer and observer.is_connected and heard:
            report = dataclasses.replace(heard, history=history)
        else:
            report = statuses.infer_report(job, current(pods), history)
        deadline = outcome.deadline(job, has_started=report.history.attempt >= 0)
        if deadline and now >= deadline[0]:
            return _Step(statuses.ended(job, deadline[1], history, now))
        if now < placements.retry_at(job):
            step = _Step(statuses.unchanged(job), placements.retry_at(job))
        else:
            step = await self._keep_running(job, pods, report, now)
        return dataclasses.replace(
            step, again_at=min(step.again_at, deadline[0] if deadline else math.inf)
        )

    async def _keep_running(
        self, job: TrainingJob, pods: list[Pod], report: Report, now: float
    ) -> _Step:
        waiting = pods_to_create(job, pods, report.history)
        creation = Creation(prepared=job.status.incarnations is not None or bool(pods))
        if due := [planned for planned in waiting if planned.not_before <= now]:
            blocking_pod = [planned.blocking_pod for planned in due if planned.blocking_pod]
            await for_each(blocking_pod, lambda pod: removal.force_delete(self._kube, pod))
            token, wanted = names.token(job, self._key), [planned.pod for planned in due]
            creation = await create(self._kube, job, token, self._cluster_config, wanted)
        if creation.refusal and creation.is_hopeless and report.history.attempt < 0:
            ending = outcome.from_mistake(creation.refusal)
            return _Step(statuses.ended(job, ending, report.history, now))
        latest = current(pods + creation.pods)
        await self._pass_on_policy(job, latest.get(0))

        queue = obstacle = None
        if report.phase != Phase.RUNNING:
            queue = pending_reasons.queue(job, latest.values())
            obstacle = creation.refusal or queue or await self._obstacle(job, latest.values())
            report = dataclasses.replace(report, message=obstacle or report.message)
        status = statuses.ongoing(job, report, now)
        status = placements.track_incomplete(job, status, latest.values(), now)
        if now >= (timeout_at := placements.timeout_at(job, status)):
            return _Step(placements.requeue(job, report, latest.values(), now))
        if creation.prepared:
            counts = incarnations.count(job, latest.values())
            status = status.model_copy(update={"incarnations": incarnations.encode(counts)})

        events, due_at = [], [timeout_at, *(it.not_before for it in waiting if it.not_before > now)]
        if obstacle and status.message != job.status.message:
            events.append(Event("Queued" if queue else "Blocked", status.message, not queue))
        if creation.prepared and job.status.incarnations is None:
            events += [Event("Overruled", text, warning=True) for text in overruled(job)]
        if creation.refusal or pending_reasons.unexplained(latest.values()):
            due_at.append(now + BLOCKED_SECONDS)
        return _Step(status, min(due_at), tuple(events))

    async def _obstacle(self, job: TrainingJob, pods: Iterable[Pod]) -> str | None:
        if found := pending_reasons.obstacle(pods):
            return found
        if not (pod := pending_reasons.unexplained(pods)):
            return None
        metadata = pod.manifest["metadata"]
        selector = f"involvedObject.uid={metadata['uid']},type=Warning"
        warnings = await self._kube.items(
            path("Event", metadata["namespace"]), fieldSelector=selector
        )
        return pending_reasons.from_events(job, pod, warnings)

    async def _pass_on_policy(self, job: TrainingJob, first: Pod | None) -> None:
        wanted = objects.policy_annotation(job)
        if first and not wanted.items() <= first.annotations.items():
            where = path("Pod", job.metadata.namespace, first.name)
            await self._kube.patch(where, {"metadata": {"annotations": wanted}})

    async def _write_status(self, key: Key, stored: Manifest, status: Status) -> None:
        """It carries the version that was read, so a stale pass cannot undo an outcome."""
        await self._kube.replace(
            f"{path(KIND, *key)}/status", stored | {"status": status.manifest()}
        )

    async def _report_unreadable(self, key: Key, stored: Manifest, error: ValidationError) -> None:
        """Only the message changes: a newer operator may have accepted this job and be back."""
        text = f"the operator cannot read this job: {'; '.join(problems.describe(error))}"
        message = one_line(text, statuses.STATUS_MESSAGE_BYTES)
        if stored.get("status", {}).get("message") != message:
            logger.warning("%s", message)
            await self._kube.patch(f"{path(KIND, *key)}/status", {"status": {"message": message}})

    def _observe(self, key: Key, job: TrainingJob, first: Pod | None) -> Observer | None:
        first = None if job.status.is_final else first
        return self._observers.follow(key, first, names.token(job, self._key))
