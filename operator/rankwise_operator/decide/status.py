"""A job's next status, and the events that announce a change of status."""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rankwise.protocol.history import History
from rankwise.protocol.identity import Assignment
from rankwise.protocol.messages import Phase, Report, TerminationMessage
from rankwise.protocol.verdict import (
    LOCATION_BYTES,
    MESSAGE_BYTES,
    OUTPUT_BYTES,
    TRACEBACK_BYTES,
    Verdict,
)
from rankwise.text import abridge, clip, count, one_line, plain
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import MAX_NODES
from rankwise_operator.api.status import (
    HELD,
    SUSPENDED,
    Condition,
    Failure,
    Status,
    WaitingReason,
)
from rankwise_operator.decide import holds, progress, times, warnings, work
from rankwise_operator.decide.actions import Action
from rankwise_operator.decide.outcome import Outcome
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names, outputs

STATUS_MESSAGE_BYTES = 1000  # an event holds 1 KiB
STALLED, DEGRADED = "Stalled", "Degraded"
# How long after its pods have turned ready the operator must have reached a coordinator, if it can.
DIAL_SECONDS = 10
# The fields of status that describe one placement's pods, and are cleared when those are released.
OF_PLACEMENT = (
    *("incarnations", "longest_stop_grace_seconds", "coordinator_pod", "resizable"),
    *("nodes", "moved_nodes", "spare_nodes"),
)
_UNSEEN = "the operator cannot reach the coordinator, so attempts and failures may be missing here"


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Step:
    """The result of a decision. The controller acts, then writes the status, then posts events."""

    status: Status
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()  # in addition to those that `events` finds in the new status
    again_at: float = math.inf  # when to look again even if nothing has changed


def gather_history(
    status: Status, termination_messages: Iterable[TerminationMessage], report: Report | None
) -> History:
    """Merges the counts and verdicts in status with those of the pods and the coordinator."""
    history = History(
        -1 if status.attempt is None else status.attempt,
        status.restarts,
        status.disruptions,
        tuple(failure.verdict() for failure in status.failures),
        has_stepped=status.placed.has_stepped
        or bool(status.progress and status.progress.goodput is not None),
        suspended=status.placed.suspended_attempt,
        revision=status.revision or 0,
        hold=holds.remembered(status),
    )
    copies = [message.history for message in termination_messages]
    copies += [report.history] if report else []
    # The status's time is added last. In a merge it would make the status, which has no streak of
    # failures, look as new as the copy that it was made from.
    history = functools.reduce(History.merge, copies, history)
    return work.with_latest(history, [work.remembered(status), *copies])


def infer_report(job: TrainingJob, pods: dict[int, Pod], history: History, now: float) -> Report:
    """Stands in for the report of a coordinator that cannot be reached.

    It goes by the pods' readiness, since an agent is ready only while it has a coordinator. It
    never guesses an attempt, which a later coordinator would take for lost and count.
    """
    nodes, needed, status = job.spec.pods, job.spec.least_nodes, job.status
    ready = sum(pod.is_ready for pod in pods.values())
    running = sum(pod.is_running for pod in pods.values())
    # Readiness lags, so it shows a new attempt only in a pod that was made after the last one.
    is_new = any(pod.handover.history.attempt == history.attempt for pod in pods.values())
    may_run = history.is_open or is_new
    has_settled = all(now >= pod.readiness_changed + DIAL_SECONDS for pod in pods.values())
    was_running = status.phase == Phase.RUNNING and running >= min(needed, status.nodes or needed)
    if may_run and (was_running or (ready >= needed and has_settled)):
        return Report(
            Phase.RUNNING, f"{running} of {count(nodes, 'pod')} running; {_UNSEEN}", history
        )
    message = f"{ready} of {count(nodes, 'pod')} ready"
    if ready and has_settled:
        return Report(Phase.PENDING, f"{message}; {_UNSEEN}", history)
    message += "; waiting for the coordinator's report" if ready >= needed else ""
    return Report(Phase.PENDING, message, history, waiting_reason=WaitingReason.PODS_STARTING)


def shown_phase(job: TrainingJob, report: Report) -> str:
    """The phase in the status of a job that is neither finished nor suspended."""
    return HELD if report.history.current_hold else str(phase_of(job, report))


def phase_of(job: TrainingJob, report: Report) -> Phase:
    """A job that waits is Pending until it first starts, and then Restarting.

    It does not matter which of those two the report has, since that may not know of the start.
    """
    if report.phase not in (Phase.PENDING, Phase.RESTARTING):
        return report.phase
    return Phase.RESTARTING if has_started(job, report) else Phase.PENDING


def has_started(job: TrainingJob, report: Report) -> bool:
    return bool(
        job.status.start_time or report.history.attempt >= 0 or report.phase == Phase.RUNNING
    )


def unchanged(job: TrainingJob) -> Status:
    """The job's present status, marked as up to date with its spec."""
    return job.status.model_copy(update={"observed_generation": job.metadata.generation})


def ongoing(
    job: TrainingJob, report: Report, now: float, waiting_reason: str | None = None
) -> Status:
    """The status of a job that is pending, running, restarting or held."""
    report = replace(report, phase=phase_of(job, report))
    phase, hold = shown_phase(job, report), holds.shown(job, report.history)
    if hold and report.waiting_reason != WaitingReason.AWAITING_FETCH:
        report = replace(report, message=holds.with_remedy(hold, report.message))
    status = _status(job, report, phase, now)
    waiting_reason = waiting_reason or (
        report.waiting_reason and one_line(report.waiting_reason, 63)
    )
    waiting_reason = waiting_reason and str(waiting_reason)
    return status.model_copy(
        update={"phase": phase, "hold": hold, "waiting_reason": waiting_reason}
    )


def suspended(job: TrainingJob, report: Report, is_done: bool, now: float) -> Status:
    """The status in the phase `Suspended`. Its condition turns true only with `is_done`."""
    status = _status(job, report, SUSPENDED, now, is_done)
    shown = status.progress
    if shown and shown.steps_per_second:
        shown = shown.model_copy(update={"steps_per_second": 0.0})
    status = status.model_copy(update={"phase": SUSPENDED, "progress": shown})
    return status.with_placement(suspended_attempt=report.history.attempt)


def ended(job: TrainingJob, outcome: Outcome, history: History, now: float) -> Status:
    """A job's final status."""
    if outcome.verdict:
        history = history.record(outcome.verdict)
    status = _status(
        job, Report(outcome.phase, outcome.message, history, outcome.progress), outcome.reason, now
    )
    return status.model_copy(
        update={"completion_time": times.show(now), "waiting_reason": outcome.waiting_reason}
    )


def events(old: Status, new: Status) -> Iterator[Event]:
    """The events for what differs between two statuses."""
    for failure in new_failures(old, new):
        message = f"attempt {failure.attempt}: {failure.verdict().with_hint}"
        yield Event(failure.cause, one_line(message, STATUS_MESSAGE_BYTES), warning=True)
    for failure in work.new_resumptions(old, new):
        message = f"after attempt {failure.attempt}: {work.resumption(failure)}"
        yield Event("Recovered", message)
    for warning in warnings.new_ones(old, new):
        yield Event(warning.reason, warning.message, warning=True)
    for reason, message in progress.new_troubles(old, new):
        yield Event(reason, message, warning=True)
    if new.is_final and not old.is_final:
        yield Event(new.phase, new.message, warning=new.phase == Phase.FAILED)
    elif new.phase == Phase.RUNNING and (
        not old.start_time or (new.attempt or 0) != (old.attempt or 0)
    ):
        yield Event("Restarted" if new.attempt else "Started", new.message)
    elif old.phase == SUSPENDED != new.phase:
        yield Event("Resumed", "making new pods")
    elif new.placed.releasing and not old.placed.releasing and new.phase != SUSPENDED:
        yield Event("Requeued", new.message, warning=True)
    yield from _size_events(old, new)
    for kind in (STALLED, SUSPENDED, HELD):
        if is_true(new, kind) and not is_true(old, kind):
            yield Event(kind, new.message, warning=kind != SUSPENDED)


def _size_events(old: Status, new: Status) -> Iterator[Event]:
    if not (old.nodes and new.nodes):
        return
    if old.nodes != new.nodes:
        sizes = f"{count(new.nodes, 'node')}, after {old.nodes}"
        yield Event("Resized", f"attempt {new.attempt} runs on {sizes}")
    elif old.moved_nodes != new.moved_nodes:
        before, after = (Assignment(new.nodes, 1, one.moved_nodes or {}).pods for one in (old, new))
        swaps = (
            f"pod {pod} has taken over node {node} from pod {before[node]}"
            for node, pod in enumerate(after)
            if pod != before[node]
        )
        yield Event("Swapped", one_line("; ".join(swaps), STATUS_MESSAGE_BYTES))


def new_failures(old: Status, new: Status) -> list[Failure]:
    known = {(failure.attempt, failure.cause) for failure in old.failures}
    return [failure for failure in new.failures if (failure.attempt, failure.cause) not in known]


def is_true(status: Status, condition: str) -> bool:
    return any((entry.type, entry.status) == (condition, "True") for entry in status.conditions)


def _status(
    job: TrainingJob, report: Report, reason: str, now: float, is_suspended: bool = False
) -> Status:
    """Builds a status from a report. A condition that has not changed keeps its transition time."""
    old, history, stamp = job.status, report.history, times.show(now)
    message, started = one_line(report.message, STATUS_MESSAGE_BYTES), has_started(job, report)
    facts = {str(Phase.RUNNING): report.phase == Phase.RUNNING, STALLED: report.is_stalled}
    shown = progress.shown(old, report)
    trouble = progress.degradation(shown, report.phase)
    # The reason and the message of each condition that has its own.
    wording = {DEGRADED: trouble} if trouble else {}
    if report.is_stalled:
        wording[STALLED] = "NoProgress", message
    rare = {DEGRADED: bool(trouble), SUSPENDED: is_suspended, HELD: reason == HELD}
    for kind, is_so in rare.items():
        if is_so or any(condition.type == kind for condition in old.conditions):
            facts[kind] = is_so
    if report.phase in (Phase.SUCCEEDED, Phase.FAILED):
        facts[str(report.phase)] = True
    since = {
        (condition.type, condition.status): condition.last_transition_time
        for condition in old.conditions
    }
    conditions = []
    for kind, is_so in facts.items():
        has_message = is_so or kind not in (STALLED, *rare)
        own_reason, own_message = wording.get(kind, (reason, message if has_message else ""))
        conditions.append(
            Condition(
                type=kind,
                status=str(is_so),
                reason=one_line(own_reason, 63),
                message=own_message,
                last_transition_time=since.get((kind, str(is_so)), stamp),
            )
        )
    status = Status(
        phase=report.phase.value,
        message=message,
        conditions=conditions,
        observed_generation=job.metadata.generation,
        selector=names.selector(job),
        output_path=outputs.folder(job),
        attempt=history.attempt if history.attempt >= 0 else None,
        revision=max(history.revision, 0) or None,
        restarts=history.restarts,
        disruptions=history.disruptions,
        progress=shown,
        charts=old.charts,
        failures=[_failure(verdict) for verdict in history.failures],
        warnings=old.warnings,
        start_time=old.start_time or (stamp if started else None),
        placement=old.placement,
        **{name: getattr(old, name) for name in OF_PLACEMENT},
    )
    status = _with_size(job, status, report)
    status = work.recorded(job, status, history, report.progress)
    # Suspensions before the start extended the start deadline, and must not extend the active one.
    return status.with_placement(suspended_seconds=0) if started and not old.start_time else status


def _with_size(job: TrainingJob, status: Status, report: Report) -> Status:
    """Adds the attempt's nodes. They are limited here too, since a job can forge its report."""
    spec, nodes, moved = job.spec, status.nodes, status.moved_nodes
    if assignment := report.assignment:
        nodes = min(max(assignment.nodes, 1), MAX_NODES)
        pairs = assignment.moved.items()
        moved = {pod: node for pod, node in pairs if re.fullmatch("[0-9]{1,4}", pod)} or None
    elif report.phase == Phase.RUNNING:
        nodes = nodes or spec.nodes
    size = {
        "nodes": nodes,
        "moved_nodes": moved,
        "world_size": (nodes or spec.nodes) * spec.procs,
        "spare_nodes": min(max(report.spares, 0), spec.pods) if spec.spare_nodes else None,
    }
    return status.model_copy(update=size)


def _failure(verdict: Verdict) -> Failure:
    """Cleans and limits every text of a verdict, since a job can forge its own."""
    return Failure(
        attempt=verdict.attempt,
        cause=one_line(verdict.cause, 63),
        message=one_line(verdict.message, MESSAGE_BYTES),
        rank=verdict.rank,
        node_index=verdict.node_index,
        pod_index=verdict.pod_index,
        node_name=verdict.node_name and one_line(verdict.node_name, 253),
        location=verdict.location and one_line(verdict.location, LOCATION_BYTES),
        hint=verdict.hint and one_line(verdict.hint, MESSAGE_BYTES),
        traceback=verdict.traceback and abridge(plain(verdict.traceback), TRACEBACK_BYTES),
        exit_code=verdict.exit_code,
        last_output=verdict.last_output and clip(plain(verdict.last_output), OUTPUT_BYTES),
        time=one_line(verdict.time, 40),
        recovery_seconds=verdict.recovery_seconds,
        warm=verdict.warm,
        lost_steps=verdict.lost_steps and max(verdict.lost_steps, 0),
        resumed_from=verdict.resumed_from and one_line(verdict.resumed_from, 63),
    )
