"""Slow ranks and metrics that are not finite, as `list`, `status` and `why` show them."""

from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.text import Text

from rankwise.protocol.timings import SlowReason
from rankwise_cli.views.terminal import rows, words
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Progress, Status
from rankwise_operator.decide.progress import not_finite_lines, slow_rank_lines
from rankwise_operator.decide.status import DEGRADED

_ADVICE_BY_REASON: dict[str | None, str] = {
    SlowReason.DATA_LOADER: (
        "give the data loader more workers or the pod more CPUs, or check how fast that machine "
        "reads the data"
    ),
    SlowReason.CPU_THROTTLING: "raise the pod's CPU limit, or use fewer threads and loader workers",
    SlowReason.GPU_THROTTLING: "ask an admin to check that GPU's power limit and clock settings",
    SlowReason.GPU_HEAT: "ask an admin to check that machine's cooling",
}
_OF_THE_SCRIPT_OR_SPEC = (SlowReason.DATA_LOADER, SlowReason.CPU_THROTTLING)


def summary(status: Status) -> str | None:
    """One line, while the job is `Degraded`."""
    found = (one for one in status.conditions if (one.type, one.status) == (DEGRADED, "True"))
    return next((condition.message for condition in found), None)


def lines(status: Status) -> list[str]:
    progress = status.progress or Progress()
    return [*not_finite_lines(progress), *slow_rank_lines(progress, is_past=status.is_final)]


def view(status: Status) -> Iterator[RenderableType]:
    if found := lines(status):
        yield Text("Troubles", "bold")
        yield rows([words(line, "yellow")] for line in found)


def advice(job: TrainingJob, invoke: Callable[..., str]) -> Iterator[str]:
    """What to do about the first metric, and about the slowest rank of a job that still runs."""
    progress, name = job.status.progress or Progress(), job.metadata.name
    for metric in (progress.not_finite_since or [])[:1]:
        yield (
            "check the learning rate, the precision and the data at that step; "
            f"`{invoke(f'logs --rank {metric.rank}', name)}` has that rank's output"
        )
    for slow in [] if job.status.is_final else (progress.slow_ranks or [])[:1]:
        yield _ADVICE_BY_REASON.get(
            slow.reason,
            f"`{invoke('status', name)}` shows where each rank's time goes, and "
            f"`{invoke('stacks', name)}` what it is doing",
        )
        may_be_the_machine = slow.reason not in _OF_THE_SCRIPT_OR_SPEC
        if may_be_the_machine and not job.spec.failure_policy.slow_machine_seconds:
            yield "with spareNodes, failurePolicy.slowMachineSeconds swaps a slow machine out"
