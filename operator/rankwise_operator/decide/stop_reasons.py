"""Adds Kubernetes' reason to the verdict on a pod that was told to stop.

An agent sees only SIGTERM. Whether that was a preemption, a drain or a deletion is in the pod's
status, which only the operator can read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankwise.protocol.history import History
from rankwise.protocol.roster import Predecessor
from rankwise.protocol.verdict import TOLD_TO_STOP, Verdict
from rankwise_operator.decide.outcome import Outcome
from rankwise_operator.decide.pods import Pod
from rankwise_operator.decide.replacement import as_predecessor


def in_history(history: History, pods: Sequence[Pod]) -> History:
    """The same history, with each reason that one of these pods still knows."""
    failures = tuple(_with_reason(failure, history, pods) for failure in history.failures)
    return replace(history, failures=failures)


def in_outcome(outcome: Outcome, history: History) -> Outcome:
    """Adds the reason to the last verdict of `history`, if the outcome quotes that without it."""
    if not (last := history.last_failure):
        return outcome
    unexplained = replace(last, message=TOLD_TO_STOP)
    return replace(outcome, message=outcome.message.replace(str(unexplained), str(last)))


def _with_reason(failure: Verdict, history: History, pods: Sequence[Pod]) -> Verdict:
    if failure.message == TOLD_TO_STOP:
        for ended in _ended_pods(failure.pod, history, pods):
            if ended and (ended.attempt, ended.verdict.cause) == (failure.attempt, failure.cause):
                return replace(failure, message=ended.verdict.message)
    return failure


def _ended_pods(
    node: int | None, history: History, pods: Sequence[Pod]
) -> Iterator[Predecessor | None]:
    """How a node's pods have ended. A pod that is gone is known from its successor's handover."""
    for pod in pods:
        if pod.node == node:
            yield pod.handover.predecessor
            if pod.is_lost:
                yield as_predecessor(pod, history)
