"""`rankwise why`: explains why a job waits, is slow, stalls or has failed, and what to do."""

import dataclasses
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text

from rankwise.protocol.messages import Phase
from rankwise.protocol.queries import Stack
from rankwise.text import count
from rankwise_cli.client import checkpoints, left_out, size
from rankwise_cli.views import stacks, troubles, work
from rankwise_cli.views.status import headline, phase_of
from rankwise_cli.views.terminal import indented, rows, words
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import HELD, SUSPENDED, Failure, Status, WaitingReason
from rankwise_operator.decide import pending_reasons
from rankwise_operator.decide.status import STALLED
from rankwise_operator.decide.work import resumption

MAX_STACKS = 3
_QUOTA_ADVICE = "end another job of this namespace, ask for less, or have the quota raised"
_ADVICE_BY_REASON: dict[str | None, str] = {
    WaitingReason.QUEUED: "it starts once its queue admits it; asking for less may be quicker",
    WaitingReason.CODE_MISSING: (
        "it goes on once that is uploaded; if the upload was cut off, run the job anew"
    ),
    WaitingReason.SCHEDULER_MISSING: (
        "run it without that queue or gang, or ask an admin to install it"
    ),
    WaitingReason.PROFILE_UNUSABLE: (
        "name another, or ask an admin to add it to the chart's values or to mend it there"
    ),
    WaitingReason.POD_COUNT_EXCEEDED: _QUOTA_ADVICE,
    WaitingReason.IMAGE_NOT_PULLED: "check the image's name, and imagePullSecrets",
    WaitingReason.POD_TOO_LARGE: (
        "it can never fit unless a larger machine is added; ask for less on each node"
    ),
    WaitingReason.PODS_STARTING: "its pods are starting; pulling a large image takes minutes",
    WaitingReason.PREPARING: "prepare has not finished; its output is in the logs",
}
# For what reaches the operator only as text: the details that the API server, the scheduler and the
# kubelet give. The first match counts.
_ADVICE_BY_TEXT = {
    "exceeded quota": _QUOTA_ADVICE,
    "must specify": "the namespace's quota needs requests; give --cpu and --memory, or resources",
    "violates PodSecurity": "run it with --restricted, or give it a securityContext or a profile",
    r'(secret|configmap|persistentvolumeclaim) "[^"]*" not found|couldn.t find key': (
        "create that in the job's namespace, and the job goes on by itself"
    ),
    "Insufficient": "no machine has that much free; ask for less on each node, or wait for room",
    "untolerated taint|affinity/selector": "check the template's tolerations and nodeSelector",
}


@dataclass(frozen=True)
class Answer:
    """What `rankwise why` has found, to be shown as text or as data."""

    job: TrainingJob
    message: str
    advice: str | None
    failure: Failure | None
    stacks: Sequence[Stack]

    def data(self) -> Manifest:
        status = self.job.status
        return {
            "phase": phase_of(status),
            "message": self.message,
            "advice": self.advice,
            "failure": self.failure and self.failure.manifest(),
            "checkpoint": status.checkpoint and status.checkpoint.manifest(),
            "troubles": troubles.lines(status),
            "warnings": [warning.manifest() for warning in status.warnings or []],
            "stacks": [dataclasses.asdict(stack) for stack in self.stacks],
        }


def explain(job: TrainingJob, found: Sequence[Stack], invoke: Callable[..., str]) -> Answer:
    """Builds the answer. `invoke` spells out a `rankwise` command for the user to type."""
    status, name = job.status, job.metadata.name
    phase, message = phase_of(status), status.message
    failure, advice = status.failures[-1] if status.failures else None, None
    if not message:
        message, advice = "no operator has seen this job", f"try `{invoke('doctor')}`"
    elif phase == SUSPENDED:
        failure = None
        if job.spec.suspend:
            advice = f"`{invoke('resume', name)}` runs it again"
        else:
            advice = "it has been resumed, and gets new pods once its old ones have stopped"
    elif phase == STALLED:
        failure, advice = None, f"`{invoke('stacks', name)}` shows every rank"
        if not job.spec.failure_policy.hang_timeout_seconds:
            advice += "; nothing ends a stall without --hang-timeout, or hangTimeoutSeconds"
    elif phase == HELD and status.hold:
        message = f"{status.hold.reason}; it keeps its pods until {status.hold.until}"
        advice = (
            f"`{invoke('shell', name)}` opens a shell in its folder, `{invoke('sync', name)}` "
            f"runs your fix, and `{invoke('restart', name)}` tries again as it is"
        )
    elif phase != Phase.RUNNING:
        advice = advice_for(status)
    elif size.is_short(job):
        remedy = advice_for(status) or f"`{invoke('status', name)}` shows them"
        advice = (
            f"it trains on {status.nodes} of {job.spec.nodes} nodes, and grows once more pods are "
            f"ready; {remedy}"
        )
    if failure and phase == Phase.FAILED:
        # The verdict is shown in full below, so leave it out of the title.
        message = message.partition(f": {failure.verdict()}")[0]
        if status.attempt is not None and failure.attempt <= status.attempt:
            rank = "" if failure.rank is None else f" --rank {failure.rank}"
            advice = f"`{invoke(f'logs --attempt {failure.attempt}{rank}', name)}` has the output"
    if failure and (hint := left_out.advice(job, failure)):
        failure = failure.model_copy(update={"hint": hint})
    advice = "\n".join(filter(None, [advice, *troubles.advice(job, invoke)])) or None
    return Answer(job, message, advice, failure, found)


def advice_for(status: Status) -> str | None:
    """What to do about whatever keeps or kept a job from running, if that is a known problem."""
    reason = pending_reasons.of_status(status)
    is_out_of_queue = status.is_final and reason == WaitingReason.QUEUED
    if reason in _ADVICE_BY_REASON and not is_out_of_queue:
        return _ADVICE_BY_REASON[reason]
    return next(
        (advice for text, advice in _ADVICE_BY_TEXT.items() if re.search(text, status.message)),
        None,
    )


def view(answer: Answer) -> RenderableType:
    job = answer.job
    title = [words(job.metadata.name, "bold"), headline(job.status)]
    parts: list[RenderableType] = [Text("  ").join([*title, words(answer.message)])]
    if found := list(troubles.view(job.status)):
        parts += [Text(), *found]
    if answer.failure:
        parts += [Text(), *_failure(answer.failure, job.status.failures[0])]
    if answer.stacks:
        rest = tuple(rank for stack in answer.stacks[MAX_STACKS:] for rank in stack.ranks)
        parts += [Text(), stacks.view(answer.stacks[:MAX_STACKS], 0)]
        parts += [words(f"\nelsewhere: {count(len(rest), 'more rank')}", "dim")] if rest else []
    for section in (work.warnings, work.saved):
        if lines := list(section(job.status, time.time())):
            parts += [Text(), *lines]
    if advice := list(filter(None, [answer.advice, checkpoints.advice(job.status)])):
        parts += [Text(), words("\n".join(advice), "cyan")]
    return Group(*parts)


def _failure(failure: Failure, first: Failure) -> Iterator[RenderableType]:
    """Describes the latest failure, and the job's first one too if that was different."""
    yield Text.assemble(
        (f"Attempt {failure.attempt} failed", "bold"), "  ", words(failure.cause, "red")
    )
    place = {
        "rank": failure.rank,
        "node": failure.node_index,
        "pod": failure.pod_index,
        "machine": failure.node_name,
    }
    is_new = (first.cause, first.location) != (failure.cause, failure.location)
    facts = {
        "who": ", ".join(f"{word} {value}" for word, value in place.items() if value is not None),
        "where": failure.location,
        "what": failure.message,
        "hint": failure.hint,
        "then": resumption(failure),
        "at first": is_new and f"attempt {first.attempt}, {first.cause}: {first.verdict()}",
    }
    yield rows(
        (Text(name, "dim"), words(fact, "yellow" if name == "hint" else ""))
        for name, fact in facts.items()
        if fact
    )
    # The last output is often the end of the traceback.
    traceback, lines = failure.traceback or "", (failure.last_output or "").splitlines()
    output = "\n".join(line for line in lines if line not in traceback.splitlines())
    for text in filter(None, [traceback, output]):
        yield from (Text(), indented(words(text.rstrip())))
