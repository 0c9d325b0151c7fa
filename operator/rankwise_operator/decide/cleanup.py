"""Gives back what a job no longer needs, and keeps its logs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rankwise.protocol.messages import Phase
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod, current, in_placement
from rankwise_operator.decide.replacement import TERMINATING_MARGIN_SECONDS, superseded

# Agents exit by themselves on success. Ending a pod sooner would mark it as failed.
SUCCESS_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Cleanup:
    end: list[Pod] = field(default_factory=list)  # stop its containers but keep the pod
    delete: list[Pod] = field(default_factory=list)
    force_delete: list[Pod] = field(default_factory=list)  # by force
    delete_job: bool = False
    again_at: float = math.inf


def cleanup(job: TrainingJob, pods: Sequence[Pod], now: float) -> Cleanup:
    """`pods` are those of every placement."""
    status, ttl = job.status, job.spec.ttl_seconds_after_finished
    if status.placed.releasing:
        return _free(pods)
    if not status.completion_time:
        return _keep_up(job, pods, now)
    finished = times.parse(status.completion_time)
    expiry = math.inf if ttl is None else finished + ttl
    if now >= expiry:
        return Cleanup(delete_job=True)
    patience = finished + SUCCESS_GRACE_SECONDS
    is_lingering = any(pod.holds_resources for pod in pods)
    if status.phase == Phase.SUCCEEDED and is_lingering and now < patience:
        return Cleanup(again_at=min(patience, expiry))
    # A gang would keep the job's quota for as long as a dead machine's pod seems to run.
    held = [pod for pod in pods if pod.gang.finalizer and pod.holds_a_machine]
    ends = [(pod, pod.stop_deadline + TERMINATING_MARGIN_SECONDS) for pod in held]
    return replace(
        _free(pods),
        force_delete=[pod for pod, end in ends if now >= end],
        again_at=min([expiry, *(end for _, end in ends if now < end)]),
    )


def _keep_up(job: TrainingJob, everything: Sequence[Pod], now: float) -> Cleanup:
    number, pods = job.status.placed.number, in_placement(job, everything)
    previous, older = superseded(pods)
    # Not only once it has a successor, which may need the quota that its sidecar holds.
    ended = [it for it in current(pods).values() if it.has_ended]
    spent = [it for it in ended if now >= it.reason_known_at]
    again_at = min(
        (it.reason_known_at for it in ended if now < it.reason_known_at), default=math.inf
    )
    # No kubelet is going to end these.
    stranded = [
        it
        for it in pods
        if it.holds_resources and (it.given_up or (it in previous and not it.machine))
    ]
    # An earlier placement's logs are kept until there are new ones, unless a quota counts its pods.
    are_spare = any(it.has_logs for it in pods) or "count/pods" in job.status.message
    released = [
        it for it in everything if it.placement < number and (are_spare or it.holds_resources)
    ]
    ending = [it for it in previous + spent if it not in stranded]
    return Cleanup(_to_end(ending), _to_delete(older + stranded + released), again_at=again_at)


def _free(pods: Sequence[Pod]) -> Cleanup:
    lingering = [pod for pod in pods if pod.holds_resources]
    return Cleanup(
        end=_to_end([pod for pod in lingering if pod.has_logs and not pod.given_up]),
        delete=_to_delete([pod for pod in lingering if pod.given_up or not pod.has_logs]),
    )


def _to_end(pods: Sequence[Pod]) -> list[Pod]:
    return [
        pod
        for pod in _to_delete(pods)
        if pod.holds_resources and pod.manifest["spec"].get("activeDeadlineSeconds") != 1
    ]


def _to_delete(pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.deletion_deadline is None]
