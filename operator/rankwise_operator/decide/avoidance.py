"""The machines that a replacement pod keeps away from."""

import math
from collections.abc import Iterable

from rankwise.protocol.history import History
from rankwise.protocol.verdict import Cause
from rankwise_operator.decide.pod_failure import explain_failure
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan.affinity import Avoidance

# Long enough for an autoscaler to bring another machine. After it, a faulty one is worth a try.
BAR_SECONDS = 600
MAX_AVOIDED = 16


def avoidance(predecessor: Pod | None, history: History) -> Avoidance:
    faulty = [it.node_name for it in history.failures if it.cause == Cause.GPU_FAULT]
    shunned, barred = [*faulty, history.suspect], []
    if pod := predecessor:
        shunned = [*pod.avoidance.shunned, *shunned]
        cause = (
            explain_failure(pod).cause
            if pod.given_up or (pod.termination_message and pod.termination_message.unfit)
            else None
        )
        if cause in (Cause.GPU_FAULT, Cause.NODE_LOST):
            shunned.append(pod.machine)
        if cause == Cause.GPU_FAULT:
            barred = [*pod.avoidance.barred, pod.machine]
    return Avoidance(_latest(shunned), _latest(barred))


def _latest(machines: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, machines)))[-MAX_AVOIDED:]


def barred_until(pod: Pod) -> float:
    """When a pod that no other machine has room for makes way for one without the bar."""
    is_unschedulable = pod.condition("PodScheduled").get("reason") == "Unschedulable"
    return pod.created + BAR_SECONDS if pod.avoidance.barred and is_unschedulable else math.inf
