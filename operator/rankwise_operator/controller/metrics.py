"""What Prometheus can scrape. docs/operator.md lists the names, which users rely on."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import REGISTRY, Counter, Gauge, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rankwise.protocol.messages import Phase
from rankwise.protocol.verdict import Cause, seconds_since_epoch
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Checkpoint, Progress, Status, WaitingReason
from rankwise_operator.controller.queue import Key
from rankwise_operator.decide import pending_reasons, work
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.pods import Pod

disable_created_metrics()  # type: ignore[no-untyped-call]

LEADER = Gauge("rankwise_leader", "1 in the replica that is at work.")
QUEUE_DEPTH = Gauge("rankwise_work_queue_depth", "Jobs that wait for the operator's attention.")
API_ERRORS = Counter("rankwise_api_errors", "Failed requests to the API server.", ["code"])
_RESTARTS = Counter("rankwise_restarts", "Failures that led to a restart.", ["namespace", "cause"])
_STALLS = Counter("rankwise_stalls", "Times that a job became stalled.", ["namespace"])
_LOST_STEPS = Counter("rankwise_lost_steps", "Steps that failures have cost.", ["namespace"])

_PER_JOB = {
    "gpus": "GPUs that the job's pods hold on machines.",
    "nodes": "How many nodes the job's latest attempt has.",
    "wanted_nodes": "How many nodes the job's spec asks for.",
    "spare_nodes": "How many of the job's spares are ready to take a lost node's place.",
    "restarts": "How much of maxRestarts the job has spent.",
    "recovery_seconds": "From the job's latest failure to the next attempt's first step.",
    "goodput": "The share of its running time in which the job took steps that were not lost.",
    "lost_steps": "How many steps the job's latest failure has cost.",
    "checkpoint_step": "The step of the job's newest checkpoint.",
    "checkpoint_timestamp_seconds": "When that checkpoint was written, in Unix time.",
    "snapshot_step": "The step of the newest snapshot that all of the job's nodes have.",
    "step": "The job's step.",
    "total_steps": "The step at which the job will end.",
    "steps_per_second": "The job's step rate.",
    "remaining_seconds": "An estimate of the time until the job's last step.",
    "degraded": "1 while the job runs with a slow rank, or a metric that is not finite.",
    "slow_ranks": "How many ranks hold the job up, counted up to 8.",
    "speed": "The share of its speed that slow ranks leave the job.",
    "not_finite_metrics": "How many of the running job's metrics are NaN or infinite.",
    "stalled": "1 while the job is stalled.",
    "queued": "1 while the job waits in a gang scheduler's queue.",
}
# A job can make up causes, and each label value would be a series for the life of the process.
_CAUSES, _OTHER = frozenset(map(str, Cause)), "Other"


@dataclass(frozen=True)
class _Facts:
    """One job's phase, and the value of each of its gauges, by the keys of `_PER_JOB`."""

    phase: str
    values: dict[str, float | None]


class Jobs(Collector):
    """The latest figures of every job, which each pass updates and each scrape reads.

    A deleted job must be forgotten, or its series would stay.
    """

    def __init__(self) -> None:
        self._jobs: dict[Key, _Facts] = {}

    def update(self, key: Key, job: TrainingJob, pods: Sequence[Pod]) -> None:
        """Sets a job's gauges. A finished job counts only towards `rankwise_jobs`."""
        status, checkpoint = job.status, job.status.checkpoint or Checkpoint()
        progress, is_running = status.progress or Progress(), status.phase == Phase.RUNNING
        losses = [failure.lost_steps for failure in reversed(status.failures)]
        recoveries = [failure.recovery_seconds for failure in reversed(status.failures)]
        values: dict[str, float | None] = {
            "gpus": job.spec.gpus_per_node * sum(pod.holds_a_machine for pod in pods),
            "nodes": status.nodes,
            "wanted_nodes": job.spec.nodes,
            "spare_nodes": status.spare_nodes,
            "restarts": status.restarts,
            "recovery_seconds": next((taken for taken in recoveries if taken is not None), None),
            "goodput": progress.goodput,
            "lost_steps": next((lost for lost in losses if lost is not None), None),
            "checkpoint_step": checkpoint.step,
            "checkpoint_timestamp_seconds": seconds_since_epoch(checkpoint.time or ""),
            "snapshot_step": checkpoint.snapshot_step,
            "step": progress.step,
            "total_steps": progress.total_steps,
            "steps_per_second": progress.steps_per_second,
            "remaining_seconds": progress.seconds_left,
            "degraded": statuses.is_true(status, statuses.DEGRADED),
            "slow_ranks": len(progress.slow_ranks or []),
            "speed": progress.speed,
            "not_finite_metrics": len(progress.not_finite or []) if is_running else 0,
            "stalled": statuses.is_true(status, statuses.STALLED),
            "queued": pending_reasons.of_status(status) == WaitingReason.QUEUED,
        }
        self._jobs[key] = _Facts(status.phase, {} if status.is_final else values)
        # Start the counters at 0, since Prometheus sees no increase in one that first appears at 1.
        _STALLS.labels(key.namespace)
        _LOST_STEPS.labels(key.namespace)
        for cause in _CAUSES:
            _RESTARTS.labels(key.namespace, cause)

    def count(self, key: Key, old: Status, new: Status) -> None:
        """Counts the restarts, the lost steps and the stall that one write of status has added."""
        for failure in statuses.new_failures(old, new):
            if not (new.is_final or new.hold) or failure.attempt < (new.attempt or 0):
                cause = failure.cause if failure.cause in _CAUSES else _OTHER
                _RESTARTS.labels(key.namespace, cause).inc()
        for failure in work.new_resumptions(old, new):
            _LOST_STEPS.labels(key.namespace).inc(failure.lost_steps or 0)
        if statuses.is_true(new, statuses.STALLED) and not statuses.is_true(old, statuses.STALLED):
            _STALLS.labels(key.namespace).inc()

    def forget(self, key: Key) -> None:
        self._jobs.pop(key, None)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs = GaugeMetricFamily("rankwise_jobs", "Jobs by phase.", labels=["namespace", "phase"])
        phases = collections.Counter((key.namespace, job.phase) for key, job in self._jobs.items())
        for labels, number in phases.items():
            jobs.add_metric(labels, number)
        yield jobs
        for name, meaning in _PER_JOB.items():
            family = GaugeMetricFamily(f"rankwise_job_{name}", meaning, labels=Key._fields)
            for key, facts in self._jobs.items():
                if (value := facts.values.get(name)) is not None:
                    family.add_metric(key, value)
            yield family


JOBS = Jobs()
REGISTRY.register(JOBS)
