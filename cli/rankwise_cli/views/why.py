"""`rankwise why`."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text

from rankwise.protocol.messages import Phase
from rankwise.protocol.queries import Stack
from rankwise_cli.views import stacks, terminal
from rankwise_cli.views.status import phase_of
from rankwise_cli.views.terminal import indented, rows, words
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import SUSPENDED, Failure
from rankwise_operator.decide.pending_reasons import NO_CODE, QUEUED
from rankwise_operator.decide.status import STALLED

MAX_STACKS = 3
# For what status says is in the way. The first that matches counts.
_ADVICE = {
    f"^{QUEUED}": "it starts once its queue admits it; asking for less may be quicker",
    NO_CODE: "it goes on once that is uploaded; if the upload was cut off, run the job anew",
    r"\w+ is not installed": "run it without that queue or gang, or ask an admin to install it",
    "there is no profile": "name another, or ask an admin to add it to the chart's values",
    "exceeded quota": "end another job of this namespace, ask for less, or have the quota raised",
    "must specify": "the namespace's quota needs requests; give --cpu and --memory, or resources",
    "violates PodSecurity": "give the pod and the trainer a securityContext, or use a profile",
    "ErrImage|ImagePull|InvalidImageName": "check the image's name, and imagePullSecrets",
    r'(secret|configmap|persistentvolumeclaim) "[^"]*" not found|couldn.t find key': (
        "create that in the job's namespace, and the job goes on by itself"
    ),
    "Insufficient": "no machine has that much free; ask for less on each node, or wait for room",
    "untolerated taint|affinity/selector": "check the template's tolerations and nodeSelector",
    "running prepare": "prepare has not finished; its output is in the logs",
    r"^\d+ of \d+ pods? ready": "its pods are starting; pulling a large image takes minutes",
}


@dataclass(frozen=True)
class Answer:
    job: TrainingJob
    message: str
    advice: str | None
    failure: Failure | None
    stacks: Sequence[Stack]

    def data(self) -> Manifest:
        return {
            "phase": phase_of(self.job.status),
            "message": self.message,
            "advice": self.advice,
            "failure": self.failure and self.failure.manifest(),
            "stacks": [dataclasses.asdict(it) for it in self.stacks],
        }


def explain(job: TrainingJob, found: Sequence[Stack], invoke: Callable[..., str]) -> Answer:
    """`invoke` spells out a command of ours."""
    status, name = job.status, job.metadata.name
    phase, message = phase_of(status), status.message
    failure, advice = status.failures[-1] if status.failures else None, None
    if not message:
        message, advice = "no operator has seen this job", f"try `{invoke('doctor')}`"
    elif phase == SUSPENDED:
        message, advice = "spec.suspend is true", f"`{invoke('resume', name)}` runs it again"
        failure = None
    elif phase == STALLED:
        failure, advice = None, f"`{invoke('stacks', name)}` shows every rank"
        if not job.spec.failure_policy.hang_timeout_seconds:
            advice += "; nothing ends a stall unless failurePolicy.hangTimeoutSeconds is set"
    elif phase != Phase.RUNNING:
        advice = advice_for(message)
    if failure and phase == Phase.FAILED:
        message = message.partition(f": {failure.verdict()}")[0]
        if status.attempt is not None and failure.attempt <= status.attempt:
            rank = "" if failure.rank is None else f" --rank {failure.rank}"
            advice = f"`{invoke(f'logs --attempt {failure.attempt}{rank}', name)}` has the output"
    return Answer(job, message, advice, failure, found)


def advice_for(message: str) -> str | None:
    """What to do about the obstacle that a waiting job's status message names, if it is known."""
    return next((advice for seen, advice in _ADVICE.items() if re.search(seen, message)), None)


def view(answer: Answer) -> RenderableType:
    job = answer.job
    title = [words(job.metadata.name, "bold"), terminal.phase(phase_of(job.status))]
    parts: list[RenderableType] = [Text("  ").join([*title, words(answer.message)])]
    if answer.failure:
        parts += [Text(), *_failure(answer.failure, job.status.failures[0])]
    if answer.stacks:
        rest = tuple(rank for it in answer.stacks[MAX_STACKS:] for rank in it.ranks)
        parts += [Text(), stacks.view(answer.stacks[:MAX_STACKS], 0)]
        parts += [words(f"\n{len(rest)} more ranks are elsewhere", "dim")] if rest else []
    if answer.advice:
        parts += [Text(), words(answer.advice, "cyan")]
    return Group(*parts)


def _failure(failure: Failure, first: Failure) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"Attempt {failure.attempt} failed", "bold"), "  ", words(failure.cause, "red")
    )
    place = {"rank": failure.rank, "node": failure.node_index, "machine": failure.node_name}
    is_new = (first.cause, first.location) != (failure.cause, failure.location)
    facts = {
        "who": ", ".join(f"{word} {it}" for word, it in place.items() if it is not None),
        "where": failure.location,
        "what": failure.message,
        "hint": failure.hint,
        "at first": is_new and f"attempt {first.attempt}, {first.cause}: {first.verdict()}",
    }
    yield rows(
        (Text(name, "dim"), words(it, "yellow" if name == "hint" else ""))
        for name, it in facts.items()
        if it
    )
    for text in filter(None, [failure.traceback, failure.last_output]):
        yield from (Text(), indented(words(text.rstrip())))
