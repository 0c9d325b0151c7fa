"""The top of the decisions: what one pass does about a job, in whichever state the job is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, Report
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import SUSPENDED
from rankwise_operator.decide import (
    holds,
    outcome,
    pending_reasons,
    placements,
    progress,
    roster,
    stop_reasons,
    unreachable_pods,
    warnings,
)
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.actions import DeletePlacement, GiveUpOnPod
from rankwise_operator.decide.pods import Pod, current, gang_of, termination_messages, wanted
from rankwise_operator.decide.status import Step
from rankwise_operator.decide.upkeep import Upkeep, plan_upkeep
from rankwise_operator.plan import checkpoints, command, gangs, outputs


@dataclass(frozen=True)
class CoordinatorView:
    """What the operator knows of a job's coordinator at one moment."""

    last_report: Report | None = None  # kept after the connection has broken
    is_connected: bool = False
    is_first_dial_pending: bool = False  # so having no report proves nothing yet
    pod: int | None = None  # the index of the pod that it is connected to

    @property
    def live_report(self) -> Report | None:
        return self.last_report if self.is_connected else None


def pods_to_give_up_on(
    job: TrainingJob, pods: Sequence[Pod], coordinator: CoordinatorView | None, now: float = 0.0
) -> list[GiveUpOnPod]:
    """The first decision of a pass. `next_step` must be given the pods with these annotations.

    `pods` are the current placement's. `coordinator` is None if no pod has had an address to dial.
    """
    if not coordinator or coordinator.is_first_dial_pending or job.status.placed.releasing:
        return []
    index = roster.recorded_coordinator(job) if coordinator.pod is None else coordinator.pod
    spec, report = job.spec, coordinator.live_report
    min_nodes = spec.least_nodes if spec.is_elastic else None
    lost = unreachable_pods.lost(current(pods), report, index, spec.lease, now, min_nodes)
    return [GiveUpOnPod(pod, reason) for pod, reason in lost]


def next_step(
    job: TrainingJob, pods: Sequence[Pod], coordinator: CoordinatorView | None, now: float
) -> Step | Upkeep:
    """The actions to take, and the status to write after them.

    A job that should be running gets an `Upkeep`, since its status depends on how the actions go.
    Each write of status causes another pass, so a step need only move the job on by one state.
    """
    status, coordinator = job.status, coordinator or CoordinatorView()
    if status.is_final:
        return Step(statuses.unchanged(job))
    job = warnings.noted(job, coordinator.last_report)
    job = progress.with_charts(job, coordinator.last_report)
    if status.placed.releasing:
        return _release(job, pods, coordinator, now)
    if status.phase == SUSPENDED:
        transition = placements.suspended if job.spec.suspend else placements.resume
        return Step(transition(job, now))
    return _advance(job, pods, coordinator, now)


def _release(
    job: TrainingJob, pods: Sequence[Pod], coordinator: CoordinatorView, now: float
) -> Step:
    """Waits until no rank can be left, and then deletes the rest of the placement."""
    status = placements.releasing(job, pods, now, coordinator.last_report)
    gone_at = placements.gone_at(job, pods)
    # Deleting the group may delete the pods, so their termination messages go into status first.
    if status != job.status or now < gone_at:
        return Step(status, again_at=max(gone_at, now))
    # The coordinator's pod cannot lose it, and so trains on until its kubelet stops it.
    report = coordinator.live_report
    if coordinator.is_first_dial_pending or (report and report.phase == Phase.RUNNING):
        return Step(status)
    return Step(placements.released(job, now), (DeletePlacement(gang_of(job, pods)),))


def _advance(
    job: TrainingJob, pods: Sequence[Pod], coordinator: CoordinatorView, now: float
) -> Step | Upkeep:
    """Finishes the job, begins to suspend it, or keeps it running."""
    messages, last_report = termination_messages(pods), coordinator.last_report
    history = statuses.gather_history(job.status, messages, last_report)
    history = stop_reasons.in_history(history, pods)
    if result := outcome.from_agents(messages, last_report, history):
        result = stop_reasons.in_outcome(result, history)
    result = result or outcome.from_failed_starts(job, pods)
    if job.spec.suspend and not result:
        status = placements.suspend(job, history, now)
        return Step(placements.record_stopping_pods(job, status, pods, now))
    if job.status.incarnations is None and (mistake := _mistake(job)):
        result = outcome.from_mistake(mistake)
    if result:
        return Step(statuses.ended(job, result, history, now))

    report = _report(job, wanted(job, pods), coordinator, history, now)
    deadlines = (
        outcome.deadline(job, statuses.has_started(job, report)),
        holds.deadline(job, history),
    )
    deadline = min(filter(None, deadlines), key=lambda pair: pair[0], default=None)
    if deadline and now >= deadline[0]:
        return Step(statuses.ended(job, deadline[1], history, now))
    deadline_at = deadline[0] if deadline else math.inf
    if now < (retry_at := placements.retry_at(job)):
        return Step(statuses.unchanged(job), again_at=min(retry_at, deadline_at))
    if not coordinator.is_connected:
        # Look again once each pod's readiness has been stable for long enough to count.
        settled = (pod.readiness_changed + statuses.DIAL_SECONDS for pod in pods)
        deadline_at = min([deadline_at, *(time for time in settled if time > now)])
    return plan_upkeep(job, pods, report, now, deadline_at, coordinator.pod)


def _mistake(job: TrainingJob) -> str | None:
    """Why the job can never run, where the API server could not tell."""
    is_edited = (job.metadata.generation or 0) > 1
    return (
        command.mistake(job.spec, is_edited)
        or checkpoints.mistake(job.spec)
        or outputs.mistake(job.spec)
        or gangs.mistake(job)
    )


def _report(
    job: TrainingJob,
    pods: dict[int, Pod],
    coordinator: CoordinatorView,
    history: History,
    now: float,
) -> Report:
    """The coordinator's report or a stand-in for it, with what any starting pod waits for."""
    live, status = coordinator.live_report, job.status
    report = (
        replace(live, history=history) if live else statuses.infer_report(job, pods, history, now)
    )
    is_same_attempt = (status.attempt or 0) == max(history.attempt, 0)
    is_as_before = is_same_attempt and status.phase == statuses.shown_phase(job, report)
    if coordinator.is_first_dial_pending and is_as_before:
        return replace(
            report, message=holds.without_remedy(status), waiting_reason=status.waiting_reason
        )
    if report.phase == Phase.RUNNING:
        return report
    awaited = pending_reasons.of_startup(job, pods, has_coordinator=live is not None)
    return replace(report, message=f"{report.message}; {awaited}") if awaited else report
