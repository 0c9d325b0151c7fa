"""One pass over a job that should be running: creates its missing pods, and says how it is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rankwise.protocol.messages import Phase, Report
from rankwise.protocol.roster import Vacancy
from rankwise.text import one_line
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide import (
    incarnations,
    outcome,
    pending_reasons,
    placements,
    planned_pods,
    roster,
)
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.actions import Action, CreatePods, Creation, ForceDeletePod, PatchPod
from rankwise_operator.decide.pending_reasons import PendingReason
from rankwise_operator.decide.pods import Pod, current, wanted
from rankwise_operator.decide.replacement import pods_to_create
from rankwise_operator.decide.status import Event, Step
from rankwise_operator.plan import checkpoints, names, objects, outputs
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import coordinator_address, overruled

# How often to look at a blocked job. No watch reports a raised quota or a new event.
BLOCKED_SECONDS = 5.0
# A pod that is not ready at this age may be waiting for a Service, ConfigMap or Secret that was
# deleted. No watch reports that either, so they are looked for this often.
RESTORE_SECONDS = 30


@dataclass(frozen=True)
class Upkeep:
    """A decision in stages, because a running job's status depends on the API server's answers.

    The controller carries out `actions`, and gives the result of any `CreatePods` to `after`. On
    the `Upkeep` that this returns, it carries out `policy_updates`, reads the warning events of
    `unexplained_pod`, and calls `conclude`.
    """

    job: TrainingJob
    pods: tuple[Pod, ...]  # of the current placement, before this pass created any
    report: Report
    now: float
    actions: tuple[Action, ...]
    deadline_at: float  # when the job's start or active deadline, or another wait, runs out
    next_pod_at: float  # when the first of the pods that are not due yet will be
    creation: Creation
    notes: Mapping[int, str]  # on the replacements that are due, by index
    coordinator: int | None = 0  # the index of the pod that is to run it; None if it cannot move
    vacancies: tuple[Vacancy, ...] = ()

    def after(self, creation: Creation | None) -> "Upkeep":
        return replace(self, actions=(), creation=creation or self.creation)

    def policy_updates(self) -> list[PatchPod]:
        """Passes edits and the roster to the coordinator, as an annotation on its pod.

        The pod that was to run it before is told that it no longer is.
        """
        job, latest, given = self.job, self._all_latest, None
        if self.coordinator is not None and roster.can_move(latest.values()):
            indices = len(incarnations.count(job, latest.values()))
            given = objects.roster(job, self.coordinator, indices, self._vacancies)
        has_loss = any(pod.incarnation or pod.is_lost for pod in latest.values())
        counts = roster.last_counts(self.report.history) if given and has_loss else None
        annotations = {
            # It is never written to again, so it must hold nothing that can cease to be true.
            roster.recorded_coordinator(job): objects.policy_annotation(
                job, given and replace(given, vacancies=())
            ),
            self.coordinator or 0: objects.policy_annotation(job, given, counts),
        }
        return [
            PatchPod(pod.name, {"metadata": {"annotations": annotation}})
            for index, annotation in annotations.items()
            if (pod := latest.get(index)) and not self._cannot_start
            if not annotation.items() <= pod.annotations.items()
        ]

    def unexplained_pod(self) -> Pod | None:
        """The pod whose events are worth a request, if nothing else says why the job waits."""
        if self.report.phase == Phase.RUNNING or self._evident_reason:
            return None
        return pending_reasons.unexplained(self._latest.values())

    def conclude(self, warnings: Sequence[Manifest] = ()) -> Step:
        """The job's next status and events. `warnings` are the events of `unexplained_pod`."""
        job, now, report, latest = self.job, self.now, self.report, self._latest.values()
        refusal = self.creation.refusal
        if refusal and self._cannot_start:
            failed = statuses.ended(job, outcome.from_mistake(refusal.message), report.history, now)
            return Step(failed, again_at=self.deadline_at)

        pending = None if report.phase == Phase.RUNNING else self._pending_reason(warnings)
        if pending:
            report = replace(report, message=pending.message)
        elif self._lacks_pods and (missing := self._evident_reason):
            report = replace(report, message=f"{report.message}; {missing.message}")
        reason = pending.reason if pending else None
        status = statuses.ongoing(job, report, now, reason)
        status = placements.track_incomplete(job, status, latest, now)
        created = {pod.node for pod in self.creation.pods}
        notes = [note for node, note in self.notes.items() if node not in created]
        status = status.with_placement(planned_pods=notes or None)
        if now >= (requeue_at := placements.requeue_at(job, status, latest)):
            requeued = placements.requeue(job, report, latest, now, reason)
            requeued = placements.record_stopping_pods(job, requeued, self.pods, now)
            return Step(requeued, again_at=self.deadline_at)
        if self.creation.is_prepared:
            pods, index = list(self._all_latest.values()), self.coordinator or 0
            counts = incarnations.count(job, pods)
            records = {
                "coordinator_pod": names.pod_name(job, index, max(counts[index] - 1, 0)),
                "resizable": not roster.reason_for_fixed_size(job, pods),
                "incarnations": incarnations.encode(counts),
                "longest_stop_grace_seconds": objects.worker_policy(job).fence_grace,
            }
            status = status.model_copy(update=records)
            status = status.with_placement(retired=incarnations.encode_retired(job, pods))

        events = []
        if pending and pending.is_news(job.status):
            is_queued = pending_reasons.from_queue(job, latest) is not None
            events.append(
                Event("Queued" if is_queued else "Blocked", status.message, not is_queued)
            )
        if self.creation.is_prepared and job.status.incarnations is None:
            events += [Event("Overruled", text, warning=True) for text in overruled(job)]
        events += self._volume_events()
        again_at = min(self.deadline_at, self.next_pod_at, requeue_at)
        if refusal or pending_reasons.unexplained(latest):
            again_at = min(again_at, now + BLOCKED_SECONDS)
        return Step(status, events=tuple(events), again_at=again_at)

    def _volume_events(self) -> list[Event]:
        """Judges a placement's first pod, since that has the profile's and any webhook's mounts."""
        checks = {
            "UnsafeCheckpointPath": checkpoints.volume_warning,
            "UnsafeOutputPath": outputs.volume_warning,
        }
        return [
            Event(reason, one_line(text, statuses.STATUS_MESSAGE_BYTES), True)
            for pod in self.creation.pods
            if pod.node == pod.incarnation == 0
            for reason, check in checks.items()
            if (text := check(self.job, pod.manifest))
        ]

    @cached_property
    def _all_latest(self) -> dict[int, Pod]:
        return current([*self.pods, *self.creation.pods])

    @cached_property
    def _latest(self) -> dict[int, Pod]:
        return wanted(self.job, self._all_latest.values())

    @property
    def _vacancies(self) -> tuple[Vacancy, ...]:
        """They are given only to a pod that runs. Another would find them out of date."""
        pod = self._all_latest.get(self.coordinator or 0)
        return self.vacancies if pod and pod.is_running else ()

    @property
    def _lacks_pods(self) -> bool:
        """Whether an attempt is running on fewer pods than the job is to have."""
        assignment = self.report.assignment
        is_running = self.report.phase == Phase.RUNNING
        return is_running and assignment is not None and assignment.nodes < self.job.spec.pods

    @property
    def _cannot_start(self) -> bool:
        """Whether a malformed pod fails the job. One that has run before waits instead."""
        refusal = self.creation.refusal
        return bool(refusal and refusal.is_permanent) and self.report.history.attempt < 0

    def _pending_reason(self, warnings: Sequence[Manifest]) -> PendingReason | None:
        if pod := self.unexplained_pod():
            return pending_reasons.from_events(self.job, pod, warnings)
        return self._evident_reason

    @cached_property
    def _evident_reason(self) -> PendingReason | None:
        """Why the job waits, as far as that can be told without reading events."""
        if refusal := self.creation.refusal:
            return PendingReason(refusal.reason, refusal.message)
        latest = self._latest.values()
        return pending_reasons.from_queue(self.job, latest) or pending_reasons.from_pods(latest)


def plan_upkeep(
    job: TrainingJob,
    pods: Sequence[Pod],
    report: Report,
    now: float,
    deadline_at: float,
    followed: int | None = None,
) -> Upkeep:
    """Asks for each pod that is due, after removing any pod that would block its creation.

    Such a pod is removed only once the status has a note on it, which takes one more pass.
    `followed` is the index of the pod in which the operator has found the coordinator.
    """
    latest, missing = current(pods), pods_to_create(job, pods, report.history)
    vacant = (
        entry.pod.node for entry in missing if entry.pod.incarnation and entry.vacant_at <= now
    )
    coordinator = roster.appointee(job, latest, followed, vacant)
    planned = [entry for entry in missing if entry.pod.node < job.spec.pods]
    due = [entry for entry in planned if entry.not_before <= now]
    notes, written = planned_pods.notes(entry.pod for entry in due), job.status.placed.planned_pods
    unwritten = {node for node, note in notes.items() if note not in (written or [])}
    due = [entry for entry in due if not (entry.blocking_pod and entry.pod.node in unwritten)]
    actions: list[Action] = [
        ForceDeletePod(entry.blocking_pod) for entry in due if entry.blocking_pod
    ]
    is_restoring, next_restore_at = _restore_schedule(pods, now)
    creation = _create_pods(job, pods, [entry.pod for entry in due], coordinator)
    has_moved = coordinator != roster.recorded_coordinator(job)
    if due or is_restoring or has_moved or creation.is_resized:
        actions.append(creation)
    moments = [*(entry.not_before for entry in planned), *(entry.vacant_at for entry in missing)]
    next_pod_at = min([*(moment for moment in moments if moment > now), next_restore_at])
    earlier = Creation(is_prepared=job.status.incarnations is not None or bool(pods))
    return Upkeep(
        *(job, tuple(pods), report, now, tuple(actions), deadline_at, next_pod_at, earlier, notes),
        coordinator=creation.coordinator,
        vacancies=roster.vacancies(job, latest, missing, now),
    )


def _create_pods(
    job: TrainingJob, pods: Sequence[Pod], new: Sequence[NewPod], coordinator: int
) -> CreatePods:
    latest = max(incarnations.count(job, pods)[coordinator] - 1, 0)
    incarnation = next((pod.incarnation for pod in new if pod.node == coordinator), latest)
    address = coordinator_address(pods[-1].manifest) if pods else None
    can_move = roster.can_move(current(pods).values())
    has_group = bool(pods and pods[0].gang.kind) and not roster.reason_for_fixed_size(job, pods)
    is_resized = has_group and job.metadata.generation != job.status.observed_generation
    return CreatePods(
        tuple(new), incarnation, address, coordinator if can_move else None, is_resized
    )


def _restore_schedule(pods: Sequence[Pod], now: float) -> tuple[bool, float]:
    """Whether to look for a deleted Service or ConfigMap now, and when to do so next.

    A decision remembers nothing, so it goes by the age of the oldest pod that is not ready.
    """
    created = [pod.created for pod in current(pods).values() if _may_lack_objects(pod)]
    if not created:
        return False, math.inf
    periods, rest = divmod(now - min(created), RESTORE_SECONDS)
    return periods >= 1 and rest < BLOCKED_SECONDS, now - rest + RESTORE_SECONDS


def _may_lack_objects(pod: Pod) -> bool:
    return bool(pod.machine) and not (pod.is_ready or pod.is_lost)
