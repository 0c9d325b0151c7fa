"""Which pods to give up on, minutes before Kubernetes would. It takes a witness in the job."""

from collections.abc import Mapping

from rankwise.protocol.messages import LEASE_SECONDS, Report
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan.objects import ready_port


def lost(pods: Mapping[int, Pod], report: Report | None) -> list[tuple[Pod, str]]:
    """Each with the reason. `report` is None while the coordinator cannot be reached."""
    running = {node: pod for node, pod in pods.items() if pod.is_running and not pod.given_up}
    if not (first := running.pop(0, None)):
        return []
    # Those on node 0's machine would have gone down with it.
    witnesses = [it for it in running.values() if it.machine != first.machine] or [
        *running.values()
    ]
    if report:
        silent = {it.node: it for it in running.values() if _is_silent(it, first, report)}
        machines = {it.machine for it in witnesses}
        if len(machines) < 2 or any(it.node not in silent for it in witnesses):
            return [(it, f"was silent for {LEASE_SECONDS:.0f} s") for it in silent.values()]
    elif not witnesses or not all(_has_lost(first, it) for it in witnesses):
        return []
    return [(first, "was cut off from the other nodes")]


def _is_silent(pod: Pod, first: Pod, report: Report) -> bool:
    # A pod that this coordinator has never heard may still be in its entrypoint.
    is_overdue = pod.created < first.created and _has_had_a_coordinator(pod)
    return any(
        pod.node in it.nodes
        for it in report.silences
        if it.incarnation == pod.incarnation or (it.incarnation is None and is_overdue)
    )


def _has_lost(first: Pod, witness: Pod) -> bool:
    """Whether it was ready for as long as it had this node 0, and is no longer."""
    return (
        _has_had_a_coordinator(first)
        and _has_had_a_coordinator(witness)
        and not witness.trainer.get("ready")
        and _readiness_changed(witness) >= _started(first) + LEASE_SECONDS
    )


def _has_had_a_coordinator(pod: Pod) -> bool:
    """A readiness probe of the user's own says nothing about that."""
    probe = pod.container.get("readinessProbe", {})
    return probe.get("tcpSocket", {}).get("port") == ready_port(pod.manifest, pod.node) and (
        bool(pod.trainer.get("ready")) or _readiness_changed(pod) > _started(pod) + LEASE_SECONDS
    )


def _readiness_changed(pod: Pod) -> float:
    stamp = pod.condition("ContainersReady").get("lastTransitionTime")
    return times.parse(stamp) if stamp else 0.0


def _started(pod: Pod) -> float:
    return times.parse(pod.trainer["state"]["running"]["startedAt"])
