"""One pass over one job: read what exists, act, write status once, then tell of it."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterable

from pydantic import ValidationError

from rankwise.protocol.messages import Phase, Report
from rankwise.text import one_line
from rankwise_operator.api import problems
from rankwise_operator.api.base import KIND, Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Status
from rankwise_operator.controller.creation import Creation, create
from rankwise_operator.controller.events import post_event
from rankwise_operator.controller.kube import ApiError, Kube, path
from rankwise_operator.controller.queue import Key
from rankwise_operator.decide import endings, incarnations, obstacles, silences
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.cleanup import cleanup
from rankwise_operator.decide.pods import Pod, current, owned
from rankwise_operator.decide.replacement import vacancies
from rankwise_operator.decide.status import Event
from rankwise_operator.observer import Observer
from rankwise_operator.plan import command, names, objects
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.profiles import Profiles
from rankwise_operator.plan.template import coordinator_port, overruled

logger = logging.getLogger(__name__)

# kopf does not report what was deleted while a watch was down, so unfinished jobs are swept.
SWEEP_SECONDS = 60.0
# Nothing announces a raised quota or a new event.
BLOCKED_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class _Step:
    status: Status
    again_at: float = math.inf
    events: tuple[Event, ...] = ()


class Reconciler:
    def __init__(
        self, kube: Kube, key: bytes, profiles: Profiles, wake: Callable[[Key], None]
    ) -> None:
        self._kube, self._key, self._profiles, self._wake = kube, key, profiles, wake
        self._observers: dict[Key, tuple[str, Observer]] = {}

    async def reconcile(self, key: Key) -> float:
        """Returns the seconds until the next pass is due."""
        try:
            return await self._pass(key) - time.time()
        except ApiError as error:
            if error.status == 409:  # somebody else wrote first
                return 0.0
            raise

    async def _pass(self, key: Key) -> float:
        stored = await self._kube.get(path(KIND, *key))
        if not stored or "deletionTimestamp" in stored["metadata"]:
            self._forget(key)
            return math.inf
        try:
            job = TrainingJob.model_validate(stored)
        except ValidationError as error:
            await self._report_unreadable(key, stored, error)
            return math.inf
        selector = f"{names.UID_LABEL}={names.uid(job)}"
        listed = await self._kube.items(path("Pod", key.namespace), labelSelector=selector)
        pods, now = owned(listed, names.uid(job)), time.time()
        if job.status.is_final:
            step = _Step(
                job.status.model_copy(update={"observed_generation": job.metadata.generation})
            )
        else:
            pods = await self._give_up_on_lost(key, job, pods)
            step = await self._advance(key, job, pods, now)
        if step.status != job.status:
            await self._write_status(key, stored, step.status)
            for event in (*step.events, *statuses.events(job.status, step.status)):
                await post_event(self._kube, job, event)
        if step.status.is_final:
            self._forget(key)
        tidy_at = await self._tidy(key, job.model_copy(update={"status": step.status}), pods, now)
        return min(step.again_at, tidy_at)

    async def _give_up_on_lost(self, key: Key, job: TrainingJob, pods: list[Pod]) -> list[Pod]:
        """The pods, with a mark on those that are to be replaced."""
        observer, marked = self._observe(key, job, current(pods).get(0)), {}
        if not observer or not observer.has_tried:
            return pods
        report = observer.report if observer.is_connected else None
        for pod, reason in silences.lost(current(pods), report):
            mark = {"metadata": {"annotations": {names.GIVEN_UP_ANNOTATION: reason}}}
            await self._kube.patch(path("Pod", key.namespace, pod.name), mark)
            marked[pod.name] = Pod(merge(pod.manifest, mark))
        return [marked.get(pod.name, pod) for pod in pods]

    async def _advance(self, key: Key, job: TrainingJob, pods: list[Pod], now: float) -> _Step:
        observer = self._observe(key, job, current(pods).get(0))
        heard = observer.report if observer else None
        notes = [pod.note for pod in pods if pod.note]
        history = statuses.gather_history(job.status, notes, heard)
        ending = endings.from_agents(notes, heard, history) or endings.from_false_starts(job, pods)
        if job.status.incarnations is None and (mistake := command.mistake(job.spec)):
            ending = endings.from_mistake(mistake)
        if ending:
            return _Step(statuses.ended(job, ending, history, now))
        if observer and observer.is_connected and heard:
            report = dataclasses.replace(heard, history=history)
        else:
            report = statuses.infer_report(job, current(pods), history)
        deadline = endings.deadline(job, has_started=report.history.attempt >= 0)
        if deadline and now >= deadline[0]:
            return _Step(statuses.ended(job, deadline[1], history, now))
        step = await self._keep_running(job, pods, report, now)
        return dataclasses.replace(
            step, again_at=min(step.again_at, deadline[0] if deadline else math.inf)
        )

    async def _keep_running(
        self, job: TrainingJob, pods: list[Pod], report: Report, now: float
    ) -> _Step:
        waiting = vacancies(job, pods, report.history)
        creation = Creation(prepared=job.status.incarnations is not None)
        if due := [vacancy.pod for vacancy in waiting if vacancy.not_before <= now]:
            creation = await create(
                self._kube, job, names.token(job, self._key), self._profiles, due
            )
        if creation.refusal and creation.is_hopeless and report.history.attempt < 0:
            ending = endings.from_mistake(creation.refusal)
            return _Step(statuses.ended(job, ending, report.history, now))
        latest = current(pods + creation.pods)
        await self._pass_on_policy(job, latest.get(0))

        events, running = [], report.phase == Phase.RUNNING
        if (
            obstacle := None
            if running
            else creation.refusal or await self._obstacle(latest.values())
        ):
            report = dataclasses.replace(report, message=obstacle)
        status = statuses.ongoing(job, report, now)
        if obstacle and status.message != job.status.message:
            events.append(Event("Blocked", status.message, warning=True))
        if creation.prepared:
            counts = incarnations.count(job, latest.values())
            status = status.model_copy(update={"incarnations": incarnations.encode(counts)})
        if job.status.observed_generation is None:
            events += [Event("Overruled", text, warning=True) for text in overruled(job)]
        sweep_at = now + (SWEEP_SECONDS if running and not creation.refusal else BLOCKED_SECONDS)
        later = [vacancy.not_before for vacancy in waiting if vacancy.not_before > now]
        return _Step(status, min([sweep_at, *later]), tuple(events))

    async def _obstacle(self, pods: Iterable[Pod]) -> str | None:
        if found := obstacles.obstacle(pods):
            return found
        if not (pod := obstacles.unexplained(pods)):
            return None
        metadata = pod.manifest["metadata"]
        selector = f"involvedObject.uid={metadata['uid']},type=Warning"
        warnings = await self._kube.items(
            path("Event", metadata["namespace"]), fieldSelector=selector
        )
        return obstacles.from_events(pod, warnings)

    async def _pass_on_policy(self, job: TrainingJob, first: Pod | None) -> None:
        wanted = objects.policy_annotation(job)
        if first and not wanted.items() <= first.annotations.items():
            where = path("Pod", job.metadata.namespace, first.name)
            await self._kube.patch(where, {"metadata": {"annotations": wanted}})

    async def _tidy(self, key: Key, job: TrainingJob, pods: list[Pod], now: float) -> float:
        chores = cleanup(job, pods, now)
        for pod in chores.end:
            where = path("Pod", key.namespace, pod.name)
            await self._kube.patch(where, {"spec": {"activeDeadlineSeconds": 1}})
        for pod in chores.delete:
            where = path("Pod", key.namespace, pod.name)
            # The next attempt waits no longer than this for its ranks. Zero would not wait at all.
            grace = max(job.spec.failure_policy.stop_grace_seconds, 1) if pod.given_up else None
            await self._kube.delete(where, pod.manifest["metadata"]["uid"], grace)
        if chores.delete_job:
            logger.info("%s: deleting it after ttlSecondsAfterFinished", key)
            await self._kube.delete(path(KIND, *key), names.uid(job))
        return chores.again_at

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
            logger.warning("%s: %s", key, message)
            await self._kube.patch(f"{path(KIND, *key)}/status", {"status": {"message": message}})

    def _observe(self, key: Key, job: TrainingJob, first: Pod | None) -> Observer | None:
        """Node 0's observer. An ended pod's stays until it is replaced, for its last report."""
        pod_uid = first.manifest["metadata"]["uid"] if first else None
        if key in self._observers:
            followed, observer = self._observers[key]
            if followed == pod_uid:
                return observer
            self._forget(key)
        if first and pod_uid and first.is_running and (address := first.status.get("podIP")):
            port, token = coordinator_port(first.manifest), names.token(job, self._key)
            observer = Observer(address, port, token, lambda: self._wake(key))
            self._observers[key] = pod_uid, observer
            return observer
        return None

    def _forget(self, key: Key) -> None:
        if key in self._observers:
            self._observers.pop(key)[1].close()
