"""`rankwise list`."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from rankwise.protocol.messages import Phase
from rankwise_cli.client import size
from rankwise_cli.views import comparison, troubles
from rankwise_cli.views.status import age, headline, phase_of
from rankwise_cli.views.terminal import time_left, words
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Progress, Status
from rankwise_operator.decide.status import STALLED

_HEADINGS = (
    *("NAMESPACE", "NAME", "PHASE", "RANKS", "SPARES", "RESTARTS"),
    *("STEP", "LEFT", "AGE", "MESSAGE"),
)


def view(
    jobs: Sequence[TrainingJob], everywhere: bool, now: float, width: int, is_wide: bool = False
) -> RenderableType:
    """One line for each job. A long line is cut at its end, so names stay whole.

    With `is_wide`, metrics and arguments take the place of the message, and nothing is cut.
    """
    table = [[Text(heading, "bold") for heading in _HEADINGS], *(_row(job, now) for job in jobs)]
    is_shown = {"NAMESPACE": everywhere, "SPARES": any(job.spec.spare_nodes for job in jobs)}
    is_shown["LEFT"] = any(_progress(job).seconds_left is not None for job in jobs)
    is_shown["MESSAGE"] = not is_wide
    columns = [index for index, name in enumerate(_HEADINGS) if is_shown.get(name, True)]
    table = [[row[index] for index in columns] for row in table]
    for heading, cells in comparison.columns(jobs) if is_wide else ():
        for row, cell in zip(table, [words(heading, "bold"), *map(words, cells)], strict=True):
            row.append(cell)
    for column in list(zip(*table, strict=True))[:-1]:
        widest = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("left", widest)
    lines = [Text("  ").join(row) for row in table]
    for line in () if is_wide else lines:
        line.truncate(width, overflow="ellipsis")
    return Group(*lines)


def _row(job: TrainingJob, now: float) -> list[Text]:
    status, progress = job.status, _progress(job)
    total = f"/{progress.total_steps}" if progress.total_steps else ""
    ranks = Text(f"{size.assignment(job).nodes}x{job.spec.procs}")
    if size.is_short(job):
        ranks.append(f" of {job.spec.nodes}x{job.spec.procs}", "yellow")
    has_spares = job.spec.spare_nodes and not status.is_final
    return [
        words(job.metadata.namespace),
        words(job.metadata.name),
        headline(status),
        ranks,
        Text(f"{status.spare_nodes or 0}/{job.spec.spare_nodes}" if has_spares else "-"),
        Text(str(status.restarts)),
        Text("-" if progress.step is None else f"{progress.step}{total}"),
        Text("-" if progress.seconds_left is None else time_left(progress.seconds_left)),
        Text(age(job, now)),
        _message(status),
    ]


def _progress(job: TrainingJob) -> Progress:
    return job.status.progress or Progress()


def _message(status: Status) -> Text:
    """A trouble comes first, since the line may be cut, unless the job has failed or stalled."""
    if not (trouble := troubles.summary(status)):
        return words(status.message)
    parts = [words(trouble, "yellow"), words(status.message)]
    is_worse = phase_of(status) in (Phase.FAILED, STALLED)
    return Text("; ").join(reversed(parts) if is_worse else parts)
