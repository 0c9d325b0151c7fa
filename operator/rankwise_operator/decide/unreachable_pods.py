"""Which unreachable pods to give up on, minutes before Kubernetes would.

The operator's own network may be what is broken, so it gives up on a pod only if another pod of the
job, a witness, cannot reach it either. The coordinator is the witness for the other pods, and
their readiness is the witness for the coordinator's.
"""

from collections.abc import Mapping

from rankwise.protocol.messages import Report, Silence
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan.objects import ready_port

WAS_SILENT = "was silent for"


def lost(
    pods: Mapping[int, Pod],
    report: Report | None,
    coordinator: int = 0,
    lease: float = DEFAULT_LEASE_SECONDS,
    now: float = 0.0,
    min_nodes: int | None = None,
) -> list[tuple[Pod, str]]:
    """The pods to give up on, each with the reason.

    `pods` are the latest of each index, and `coordinator` is the index of the coordinator's.
    `report` is None while that cannot be reached. `min_nodes` is set if the job is elastic.
    """
    running = {node: pod for node, pod in pods.items() if pod.is_running and not pod.given_up}
    first = running.pop(coordinator, None)
    if not first or (report and report.may_be_outvoted):
        return []
    # Pods on its machine would have gone down with it, so the others are better witnesses.
    elsewhere = [pod for pod in running.values() if pod.machine != first.machine]
    witnesses = elsewhere or list(running.values())
    cut_off = [(first, "was cut off from the other nodes")]
    if not report:
        alive = [pod for pod in witnesses if not _is_on_a_dead_machine(pod)]
        confirming = [pod for pod in running.values() if _has_lost(first, pod, lease)]
        # Other pods that are cut off with the coordinator's may be a majority, and train on.
        others = sum(pod.is_running for pod in pods.values()) - len(confirming)
        may_train = min_nodes is not None and others >= max(min_nodes, 2)
        is_confirmed = alive and all(_has_lost(first, pod, lease) for pod in alive)
        return cut_off if is_confirmed and not may_train else []
    silent = {
        node: silence
        for node, pod in running.items()
        if (silence := _silence(pod, first, report, lease, now))
    }
    machines = {pod.machine for pod in witnesses}
    if len(machines) > 1 and all(pod.node in silent for pod in witnesses):
        # Several machines rarely fail at once, so the coordinator may be what is cut off. In that
        # case their kubelets are alive and will soon mark them unready, so wait a second lease.
        if any(_has_lost(first, pod, lease) for pod in witnesses):
            return cut_off
        silent = {node: silence for node, silence in silent.items() if silence.is_long}
    return [(running[node], f"{WAS_SILENT} {lease:.0f} s") for node in silent]


def _silence(pod: Pod, first: Pod, report: Report, lease: float, now: float) -> Silence | None:
    """The report's entry that says this pod is silent, if any. `first` has the coordinator."""
    # A pod that this coordinator has never heard from may still be in its entrypoint. It counts as
    # silent only if it had reached an earlier coordinator.
    is_older = pod.created < first.created or pod.readiness_changed < now - lease
    is_overdue = is_older and _has_had_a_coordinator(pod, lease)
    incarnations = (pod.incarnation, None) if is_overdue else (pod.incarnation,)
    return next(
        (
            silence
            for silence in report.silences
            if silence.incarnation in incarnations and pod.node in silence.nodes
        ),
        None,
    )


def _is_on_a_dead_machine(pod: Pod) -> bool:
    """Kubernetes marks a dead machine's pod unready, but leaves its containers as last reported."""
    conditions = (pod.condition(kind).get("status") for kind in ("Ready", "ContainersReady"))
    return tuple(conditions) == ("False", "True")


def _has_lost(first: Pod, witness: Pod, lease: float) -> bool:
    """Whether the witness was connected to this coordinator, and has since become unready."""
    return (
        _has_had_a_coordinator(first, lease)
        and _has_had_a_coordinator(witness, lease)
        and not witness.trainer.get("ready")
        and witness.readiness_changed >= _started(first) + lease
    )


def _has_had_a_coordinator(pod: Pod, lease: float) -> bool:
    """Whether the pod is or was ready, by the agent's own readiness probe.

    If the user has replaced that probe, readiness says nothing about the coordinator.
    """
    probe = pod.container.get("readinessProbe", {})
    return probe.get("tcpSocket", {}).get("port") == ready_port(pod.manifest, pod.node) and (
        bool(pod.trainer.get("ready")) or pod.readiness_changed > _started(pod) + lease
    )


def _started(pod: Pod) -> float:
    return times.parse(pod.trainer["state"]["running"]["startedAt"])
