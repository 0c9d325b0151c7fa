"""Frees the resources that a job has finished with, while keeping its logs where it can."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rankwise.protocol.messages import Phase
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import WaitingReason
from rankwise_operator.decide import pending_reasons, times
from rankwise_operator.decide.actions import (
    Action,
    DeleteGroup,
    DeleteJob,
    DeletePod,
    EndPod,
    ForceDeletePod,
    PatchPod,
)
from rankwise_operator.decide.pods import Pod, current, gang_of, in_placement
from rankwise_operator.decide.replacement import TERMINATING_MARGIN_SECONDS, superseded
from rankwise_operator.plan import names

# Agents exit by themselves on success. Ending a pod sooner would mark it as failed.
SUCCESS_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Cleanup:
    """Which pods to get rid of and how, and when there will be more to do."""

    end: list[Pod] = field(default_factory=list)  # stop its containers but keep the pod
    delete: list[Pod] = field(default_factory=list)
    force_delete: list[Pod] = field(default_factory=list)
    delete_job: bool = False
    again_at: float = math.inf


def cleanup_actions(
    job: TrainingJob, pods: Sequence[Pod], now: float
) -> tuple[list[Action], float]:
    """The last actions of a pass, and the time at which more will be due.

    `job` has the status that the pass has just written, so no pod is stopped before the reason is
    on record. `pods` are those of every placement.
    """
    chosen = cleanup(job, pods, now)
    # The next attempt waits only this long for a lost pod's ranks. 0 would delete it by force.
    short_grace = max(job.spec.failure_policy.stop_grace_seconds, 1)
    actions: list[Action] = [
        *(EndPod(pod, times.show(now)) for pod in chosen.end),
        *(DeletePod(pod, short_grace if pod.given_up else None) for pod in chosen.delete),
        *map(ForceDeletePod, chosen.force_delete),
    ]
    if job.status.is_final:
        actions += _leave_gang(job, pods)
    if chosen.delete_job:
        actions.append(DeleteJob())
    return actions, chosen.again_at


def release_orphans(orphans: Sequence[Pod]) -> list[DeleteGroup]:
    """Deletes the groups of a deleted job's pods.

    Kueue would otherwise keep those pods, and their quota, for replacements that never come.
    """
    held = {pod.base_name: pod.gang for pod in orphans if pod.gang.finalizer}
    return [DeleteGroup(gang, name) for name, gang in held.items()]


def cleanup(job: TrainingJob, pods: Sequence[Pod], now: float) -> Cleanup:
    """Chooses among the pods of every placement."""
    status, ttl = job.status, job.spec.ttl_seconds_after_finished
    if status.placed.releasing:
        return _stop_all(pods)
    if not status.completion_time:
        return _while_unfinished(job, pods, now)
    finished = times.parse(status.completion_time)
    expiry = math.inf if ttl is None else finished + ttl
    if now >= expiry:
        return Cleanup(delete_job=True)
    grace_ends = finished + SUCCESS_GRACE_SECONDS
    is_lingering = any(pod.holds_resources for pod in pods)
    if status.phase == Phase.SUCCEEDED and is_lingering and now < grace_ends:
        return Cleanup(again_at=min(grace_ends, expiry))
    # Kueue would keep the job's quota for as long as a dead machine's pod seems to run.
    held = [pod for pod in pods if pod.gang.finalizer and pod.holds_a_machine]
    ends = [(pod, pod.stop_deadline + TERMINATING_MARGIN_SECONDS) for pod in held]
    return replace(
        _stop_all(pods),
        force_delete=[pod for pod, end in ends if now >= end],
        again_at=min([expiry, *(end for _, end in ends if now < end)]),
    )


def _while_unfinished(job: TrainingJob, all_pods: Sequence[Pod], now: float) -> Cleanup:
    """Keeps each node's previous pod for its logs, ended, and deletes the older ones."""
    number, pods = job.status.placed.number, in_placement(job, all_pods)
    previous, older = superseded(pods)
    # End such a pod even before it has a replacement, which may need the quota of its sidecar.
    exited = [pod for pod in current(pods).values() if pod.has_ended]
    explained = [pod for pod in exited if now >= pod.reason_known_at]
    waits = [pod.reason_known_at for pod in exited if now < pod.reason_known_at]
    # No kubelet is going to end these: their machine is unreachable, or they have none.
    stranded = [
        pod
        for pod in pods
        if pod.holds_resources and (pod.given_up or (pod in previous and not pod.machine))
    ]
    # A surplus pod that runs is left to its coordinator, which may still need it.
    surplus = [pod for pod in current(pods).values() if pod.node >= job.spec.pods]
    stranded += [pod for pod in surplus if not (pod.is_running or pod.has_ended or pod.given_up)]
    # An earlier placement's pods stay until there are newer logs, unless a quota counts them.
    is_over_quota = pending_reasons.of_status(job.status) == WaitingReason.POD_COUNT_EXCEEDED
    are_spare = is_over_quota or any(pod.has_logs for pod in pods)
    released = [
        pod for pod in all_pods if pod.placement < number and (are_spare or pod.holds_resources)
    ]
    return Cleanup(
        end=_not_yet_ended([pod for pod in previous + explained if pod not in stranded]),
        delete=_not_yet_deleted(older + stranded + released),
        again_at=min(waits, default=math.inf),
    )


def _stop_all(pods: Sequence[Pod]) -> Cleanup:
    """Ends the pods that have logs to keep and a kubelet to end them, and deletes the others."""
    live = [pod for pod in pods if pod.holds_resources]
    return Cleanup(
        end=_not_yet_ended([pod for pod in live if pod.has_logs and not pod.given_up]),
        delete=_not_yet_deleted([pod for pod in live if pod.given_up or not pod.has_logs]),
    )


def _leave_gang(job: TrainingJob, all_pods: Sequence[Pod]) -> Iterator[Action]:
    """Has the gang scheduler release a finished job's quota."""
    name = names.base_name(job)
    pods = [pod for pod in all_pods if pod.base_name == name]
    gang = gang_of(job, pods)
    if notice := gang.no_more_replacements([pod.manifest for pod in current(pods).values()]):
        yield PatchPod(*notice)
    # A scheduler with finalizers deletes the pods, and so their logs, along with the group.
    is_needed = any(pod.has_logs if gang.finalizer else pod.holds_a_machine for pod in pods)
    if gang.kind and not is_needed:
        yield DeleteGroup(gang, name)


def _not_yet_ended(pods: Sequence[Pod]) -> list[Pod]:
    return [
        pod
        for pod in _not_yet_deleted(pods)
        if pod.holds_resources and not pod.is_ended_by_operator
    ]


def _not_yet_deleted(pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.deletion_deadline is None]
