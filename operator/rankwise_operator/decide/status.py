"""A job's next status, and the events that the change deserves."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rankwise.protocol.history import History
from rankwise.protocol.messages import Note, Phase, Report
from rankwise.protocol.verdict import MESSAGE_BYTES, OUTPUT_BYTES, Verdict
from rankwise.text import clip, count, one_line, plain
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Condition, Failure, Status
from rankwise_operator.decide import times
from rankwise_operator.decide.endings import Ending
from rankwise_operator.decide.pods import Pod

STATUS_MESSAGE_BYTES = 1000  # an event holds 1 KiB


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


def gather_history(status: Status, notes: Iterable[Note], report: Report | None) -> History:
    history = History(
        -1 if status.attempt is None else status.attempt,
        status.restarts,
        status.disruptions,
        tuple(Verdict(**failure.model_dump()) for failure in status.failures),
    )
    for note in notes:
        history = history.merge(note.history)
    return history.merge(report.history) if report else history


def infer_report(job: TrainingJob, pods: dict[int, Pod], history: History) -> Report:
    """For when the coordinator cannot be reached. Agents are ready while they have one."""
    nodes, status = job.spec.nodes, job.status
    ready = sum(pod.is_ready for pod in pods.values())
    # Readiness lags, so it proves a new attempt only in a pod that was made after the last one.
    is_new = any(pod.handover.history.attempt == history.attempt for pod in pods.values())
    if ready == nodes and (history.is_open or is_new):
        attempt = history.attempt if history.is_open else history.attempt + 1
        message = f"attempt {attempt} is running on {count(nodes, 'node')}"
        return Report(Phase.RUNNING, message, dataclasses.replace(history, attempt=attempt))
    running = sum(pod.is_running for pod in pods.values())
    if status.phase == Phase.RUNNING and history.is_open and running == nodes:
        return Report(Phase.RUNNING, status.message, history)
    phase = Phase.PENDING if history.attempt < 0 else Phase.RESTARTING
    return Report(phase, f"{ready} of {count(nodes, 'pod')} ready", history)


def ongoing(job: TrainingJob, report: Report, now: float) -> Status:
    return _status(job, report, str(report.phase), now)


def ended(job: TrainingJob, ending: Ending, history: History, now: float) -> Status:
    if ending.verdict:
        history = history.record(ending.verdict)
    status = _status(job, Report(ending.phase, ending.message, history), ending.reason, now)
    return status.model_copy(update={"completion_time": times.show(now)})


def events(old: Status, new: Status) -> Iterator[Event]:
    known = {failure.attempt for failure in old.failures}
    for failure in new.failures:
        if failure.attempt not in known:
            message = f"attempt {failure.attempt}: {Verdict(**failure.model_dump())}"
            yield Event(failure.cause, message, warning=True)
    if new.is_final and not old.is_final:
        yield Event(new.phase, new.message, warning=new.phase == Phase.FAILED)
    elif new.phase == Phase.RUNNING and new.attempt != old.attempt:
        yield Event("Restarted" if new.attempt else "Started", new.message)


def _status(job: TrainingJob, report: Report, reason: str, now: float) -> Status:
    old, history, stamp = job.status, report.history, times.show(now)
    message, started = one_line(report.message, STATUS_MESSAGE_BYTES), history.attempt >= 0
    facts = {Phase.RUNNING: report.phase == Phase.RUNNING}
    if report.phase in (Phase.SUCCEEDED, Phase.FAILED):
        facts[report.phase] = True
    since = {(it.type, it.status): it.last_transition_time for it in old.conditions}
    conditions = [
        Condition(
            type=kind.value,
            status=str(holds),
            reason=one_line(reason, 63),
            message=message,
            last_transition_time=since.get((kind.value, str(holds)), stamp),
        )
        for kind, holds in facts.items()
    ]
    return Status(
        phase=report.phase.value,
        message=message,
        conditions=conditions,
        observed_generation=job.metadata.generation,
        world_size=job.spec.world_size,
        attempt=history.attempt if started else None,
        restarts=history.restarts,
        disruptions=history.disruptions,
        failures=[_failure(verdict) for verdict in history.failures],
        start_time=old.start_time or (stamp if started else None),
        incarnations=old.incarnations,
    )


def _failure(verdict: Verdict) -> Failure:
    """A job can write its own verdicts, so nothing in one is taken on trust."""
    return Failure(
        attempt=verdict.attempt,
        cause=one_line(verdict.cause, 63),
        message=one_line(verdict.message, MESSAGE_BYTES),
        rank=verdict.rank,
        node_index=verdict.node_index,
        node_name=verdict.node_name and one_line(verdict.node_name, 253),
        exit_code=verdict.exit_code,
        last_output=verdict.last_output and clip(plain(verdict.last_output), OUTPUT_BYTES),
        time=one_line(verdict.time, 40),
    )
