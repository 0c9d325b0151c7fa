"""Which pods to give up on, minutes before Kubernetes would. It takes a witness in the job."""

from collections.abc import Mapping

from rankwise.protocol.messages import Report, Silence
from rankwise.protocol.timing import LEASE_SECONDS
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
    cut_off = [(first, "was cut off from the other nodes")]
    if not report:
        heard = [it for it in witnesses if not _is_on_a_dead_machine(it)]
        return cut_off if heard and all(_has_lost(first, it) for it in heard) else []
    silent = {node: found for node, it in running.items() if (found := _silence(it, first, report))}
    if len({it.machine for it in witnesses}) > 1 and all(it.node in silent for it in witnesses):
        # If the fault is node 0's, their kubelets are alive and will soon say that they lost it.
        if any(_has_lost(first, it) for it in witnesses):
            return cut_off
        silent = {node: it for node, it in silent.items() if it.is_long}
    return [(running[node], f"was silent for {LEASE_SECONDS:.0f} s") for node in silent]


def _silence(pod: Pod, first: Pod, report: Report) -> Silence | None:
    # A pod that this coordinator has never heard may still be in its entrypoint.
    is_overdue = pod.created < first.created and _has_had_a_coordinator(pod)
    meant = (pod.incarnation, None) if is_overdue else (pod.incarnation,)
    return next(
        (it for it in report.silences if it.incarnation in meant and pod.node in it.nodes), None
    )


def _is_on_a_dead_machine(pod: Pod) -> bool:
    """Kubernetes then marks the pod unready, and leaves its containers as last reported."""
    conditions = (pod.condition(it).get("status") for it in ("Ready", "ContainersReady"))
    return tuple(conditions) == ("False", "True")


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
