"""What the operator tells a job's pods about each other: who coordinates, and who is missing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rankwise.protocol.history import History
from rankwise.protocol.roster import Predecessor, Vacancy, grouped
from rankwise.protocol.voters import Contact
from rankwise.protocol.work import JobWarning
from rankwise.text import count
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import SUSPENDED
from rankwise_operator.decide import warnings
from rankwise_operator.decide.pods import Pod, current, gang_of
from rankwise_operator.decide.replacement import PlannedPod
from rankwise_operator.plan import names

RESIZE_REFUSED = "ResizeRefused"


def can_move(pods: Iterable[Pod]) -> bool:
    """Whether the coordinator can leave pod 0, which it cannot beside release 0.1.0's worker."""
    return all(pod.has_roster for pod in pods)


def reason_for_fixed_size(job: TrainingJob, pods: Sequence[Pod]) -> str | None:
    """Why the job cannot change its size while it has these pods."""
    if not can_move(current(pods).values()):
        return "its pods run the worker of release 0.1.0"
    gang = gang_of(job, pods)
    return f"{gang.name} has admitted it as a group of fixed size" if gang.is_fixed_size else None


def held_to_size(job: TrainingJob, pods: Sequence[Pod]) -> TrainingJob:
    """The job with the size of its pods, and a warning, if an edit has asked for another in vain.

    The API server refuses such an edit, unless it comes before the job's first status.
    """
    spec, status = job.spec, job.status
    if not pods or status.is_final or not (reason := reason_for_fixed_size(job, pods)):
        return job
    made = pods[0].roster
    if (spec.nodes, spec.least_nodes, spec.pods) == (made.nodes, made.min_nodes, made.pods):
        return job
    if status.phase != SUSPENDED:
        message = (
            f"the job stays at {count(made.nodes, 'node')}, since {reason}; to change its size, "
            "suspend it and resume it"
        )
        status = warnings.added(status, [JobWarning(RESIZE_REFUSED, message)])
    size = {"nodes": made.nodes, "min_nodes": made.min_nodes, "spare_nodes": made.spares}
    return job.model_copy(update={"spec": spec.model_copy(update=size), "status": status})


def recorded_coordinator(job: TrainingJob) -> int:
    """The index of the pod that the status names as the coordinator's."""
    name = job.status.coordinator_pod
    return names.index_in(name) if name else 0


def contacts(job: TrainingJob, pods: Mapping[int, Pod]) -> list[Contact]:
    """The pods in which the coordinator may be, with the likeliest first."""
    first, is_movable = recorded_coordinator(job), can_move(pods.values())
    running = (pod for pod in pods.values() if pod.is_running and not pod.given_up)
    return [
        Contact(pod.node, pod.incarnation, address, pod.listen_port)
        for pod in sorted(running, key=lambda pod: (pod.node != first, pod.node))
        if (is_movable or pod.node == 0) and (address := pod.status.get("podIP"))
    ]


def appointee(
    job: TrainingJob, pods: Mapping[int, Pod], followed: int | None, vacant: Iterable[int]
) -> int:
    """The pod that is to run the coordinator, unless the pods have chosen another by themselves.

    `followed` is the one in which the operator has found it, and `vacant` are those that are lost.
    """
    if not can_move(pods.values()):
        return 0
    recorded, vacant = recorded_coordinator(job), set(vacant)
    running = [index for index, pod in pods.items() if pod.is_running and index not in vacant]
    for index in (followed, recorded):
        if index is not None and index in running:
            return index
    if recorded not in vacant and recorded < job.spec.pods and not job.spec.is_elastic:
        return recorded  # nothing can start without that pod anyway
    fallback = recorded if recorded < job.spec.pods else 0
    return min((index for index in running if not pods[index].is_lost), default=fallback)


def vacancies(
    job: TrainingJob, pods: Mapping[int, Pod], planned: Iterable[PlannedPod], now: float
) -> tuple[Vacancy, ...]:
    """The indices that have no running pod. `planned` has an entry for each lost or missing one."""
    found = {
        index: Vacancy((), pod.incarnation, _timeless(pod.handover.predecessor))
        for index, pod in pods.items()
        if not (pod.is_running or pod.is_lost)
    }
    for entry in planned:
        if entry.vacant_at <= now:
            new = entry.pod
            found[new.node] = Vacancy((), new.incarnation, _timeless(new.handover.predecessor))
    # A job that needs all of its pods is told only of losses. That saves a write for each start.
    if not job.spec.is_elastic:
        found = {
            index: one for index, one in found.items() if one.incarnation or index >= job.spec.pods
        }
    return grouped(found)


def last_counts(history: History) -> History | None:
    """The history, if its latest attempt has ended. A new coordinator may take that for open."""
    return None if history.is_open or history.attempt < 0 else history.brief()


def _timeless(known: Predecessor | None) -> Predecessor | None:
    """Without the time of this pass, or each pass would have something new to write."""
    return known and replace(known, verdict=replace(known.verdict, time=""))
