"""One pass over one job: read what exists, act, write status once, post events, clean up."""

import copy
import logging
import math
import time
from collections.abc import Sequence

from pydantic import ValidationError

from rankwise.text import one_line
from rankwise_operator.api import problems
from rankwise_operator.api.base import KIND, Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.status import SUSPENDED, Status
from rankwise_operator.controller.events import post_event, warnings_about
from rankwise_operator.controller.executor import Executor, delete_group, remove_finalizers
from rankwise_operator.controller.kube import Kube
from rankwise_operator.controller.metrics import JOBS
from rankwise_operator.controller.observers import Observers
from rankwise_operator.controller.queue import Key
from rankwise_operator.controller.watch_audit import WatchAudit
from rankwise_operator.decide import finalizers, roster
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.cleanup import cleanup_actions, release_orphans
from rankwise_operator.decide.pods import Pod, current, in_placement, orphaned, owned
from rankwise_operator.decide.status import Step
from rankwise_operator.decide.steps import CoordinatorView, next_step, pods_to_give_up_on
from rankwise_operator.plan import names
from rankwise_operator.plan.cluster_config import ClusterConfig

logger = logging.getLogger(__name__)


class Reconciler:
    """Feeds the functions of `decide` with what exists, and carries out what they return.

    The work queue calls `reconcile`, never twice at once for one job. Between passes it keeps only
    its connections to coordinators, so another replica can take over at any point.
    """

    def __init__(
        self, kube: Kube, token_key: bytes, cluster_config: ClusterConfig, audit: WatchAudit
    ) -> None:
        self._kube, self._token_key = kube, token_key
        self._cluster_config, self._audit = cluster_config, audit
        self._observers = Observers(audit.wake)

    def using(self, kube: Kube) -> "Reconciler":
        """A reconciler with another client, which shares everything else with this one."""
        other = copy.copy(self)
        other._kube = kube
        return other

    async def reconcile(self, key: Key) -> float:
        """Runs one pass, and returns the seconds until the next one is due."""
        if not key.name:  # somebody's pod has the job label, with an empty value
            return math.inf
        stored = await self._kube.get(path(KIND, *key))
        stored = None if stored and "deletionTimestamp" in stored["metadata"] else stored
        nodes = stored.get("spec", {}).get("nodes", 0) if stored else 0
        listed = await self._kube.pods(key.namespace, f"{names.JOB_LABEL}={key.name}", nodes)
        self._audit.record_read(listed)
        await self._free_orphans(key, listed, stored["metadata"]["uid"] if stored else None)
        if not stored:
            self._observers.forget(key)
            JOBS.forget(key)
            return math.inf
        try:
            job = TrainingJob.model_validate(stored)
        except ValidationError as error:
            await self._report_unreadable(key, stored, error)
            return math.inf

        old, pods = job.status, owned(listed, names.uid(job))
        job = roster.held_to_size(job, in_placement(job, pods))
        pods = await self._give_up_on_unreachable(key, job, pods)
        now = time.time()
        step = await self._take_step(key, job, in_placement(job, pods), now)
        if step.status != old:
            await self._write_status(key, stored, step.status)
            JOBS.count(key, old, step.status)
            for event in (*step.events, *statuses.events(old, step.status)):
                await post_event(self._kube, job, event)

        job = job.model_copy(update={"status": step.status})
        JOBS.update(key, job, pods)
        if job.status.is_final:
            self._observers.forget(key)
        elif job.status.phase == SUSPENDED:
            self._observers.announce_suspension(key)
        actions, cleanup_at = cleanup_actions(job, pods, now)
        removals, removal_at = finalizers.of_recorded_pods(job, pods, now)
        await self._executor(job).run([*actions, *removals])
        return min(step.again_at, cleanup_at, removal_at) - time.time()

    async def _free_orphans(self, key: Key, listed: Sequence[Manifest], uid: str | None) -> None:
        """Lets the pods of a deleted job go. `uid` is that of the job with its name, if any."""
        for action in release_orphans(orphaned(listed, uid)):
            await delete_group(self._kube, key.namespace, action)
        removals = finalizers.of_pods_without_a_job(listed, uid)
        await remove_finalizers(self._kube, key.namespace, removals)

    async def _give_up_on_unreachable(
        self, key: Key, job: TrainingJob, all_pods: Sequence[Pod]
    ) -> list[Pod]:
        """Annotates the pods that are lost, and returns all pods as they then are."""
        pods = in_placement(job, all_pods)
        actions = pods_to_give_up_on(job, pods, self._observe(key, job, pods), time.time())
        await self._executor(job).run(actions)
        annotated = {action.pod.name: action.annotated_pod for action in actions}
        return [annotated.get(pod.name, pod) for pod in all_pods]

    async def _take_step(self, key: Key, job: TrainingJob, pods: Sequence[Pod], now: float) -> Step:
        """Carries out the job's next step, up to the status that is to be written."""
        executor = self._executor(job)
        decision = next_step(job, pods, self._observe(key, job, pods), now)
        creation = await executor.run(decision.actions)
        if isinstance(decision, Step):
            return decision
        upkeep = decision.after(creation)
        await executor.run(upkeep.policy_updates())
        pod = upkeep.unexplained_pod()
        return upkeep.conclude(await warnings_about(self._kube, pod) if pod else [])

    async def _write_status(self, key: Key, stored: Manifest, status: Status) -> None:
        """The write carries the version that was read, so a stale pass cannot undo an outcome."""
        await self._kube.replace(
            f"{path(KIND, *key)}/status", stored | {"status": status.manifest()}
        )

    async def _report_unreadable(self, key: Key, stored: Manifest, error: ValidationError) -> None:
        """Leaves the phase alone, since a newer operator that can read the job may come back."""
        text = f"the operator cannot read this job: {'; '.join(problems.describe(error))}"
        message = one_line(text, statuses.STATUS_MESSAGE_BYTES)
        if stored.get("status", {}).get("message") != message:
            logger.warning("%s", message)
            change = {"message": message, "waitingReason": None}
            await self._kube.patch(f"{path(KIND, *key)}/status", {"status": change})

    def _observe(self, key: Key, job: TrainingJob, pods: Sequence[Pod]) -> CoordinatorView | None:
        """Keeps a connection to the job's coordinator, and returns what that has heard so far."""
        if job.status.is_final:
            return None
        contacts, token = roster.contacts(job, current(pods)), names.token(job, self._token_key)
        if not (observer := self._observers.follow(key, job, contacts, token)):
            return None
        is_pending = not observer.has_tried
        return CoordinatorView(observer.report, observer.is_connected, is_pending, observer.pod)

    def _executor(self, job: TrainingJob) -> Executor:
        return Executor(self._kube, job, names.token(job, self._token_key), self._cluster_config)
