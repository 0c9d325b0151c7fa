"""`rankwise status`."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from rankwise.protocol.messages import Phase
from rankwise.protocol.queries import STEP_RATE, averaged
from rankwise.text import abridge, count
from rankwise_cli.client.snapshot import Snapshot
from rankwise_cli.views import load, nodes, terminal, troubles, work
from rankwise_cli.views.terminal import ago, duration, rows, time_left, words
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Failure, Progress, Status
from rankwise_operator.decide import times
from rankwise_operator.decide.status import DEGRADED, STALLED, is_true
from rankwise_operator.decide.work import resumption

_BARS = "▁▂▃▄▅▆▇█"


def phase_of(status: Status) -> str:
    """The phase to show: the job's own, or `Stalled`."""
    return STALLED if is_true(status, STALLED) else status.phase


def headline(status: Status) -> Text:
    """The word beside a job's name: its phase, or `Degraded` for one that runs badly."""
    phase = phase_of(status)
    is_degraded = phase == Phase.RUNNING and is_true(status, DEGRADED)
    return terminal.phase(DEGRADED if is_degraded else phase)


def age(job: TrainingJob, now: float) -> str:
    created = job.metadata.creation_timestamp
    return duration(now - times.parse(created)) if created else ""


def view(snapshot: Snapshot, now: float) -> RenderableType:
    job, status = snapshot.job, snapshot.job.status
    current = snapshot.nodes()
    facts = [
        _size(job, len(current)),
        f"{status.restarts} of {count(job.spec.failure_policy.max_restarts, 'restart')}",
        f"{age(job, now)} old",
        *([f"revision {status.revision}"] if status.revision else []),
    ]
    title = [words(job.metadata.name, "bold"), headline(status)]
    parts: list[RenderableType] = [
        Text("  ").join([*title, Text(", ".join(facts), "dim")]),
        words(status.message or "no operator has seen this job yet"),
    ]
    if snapshot.unreachable:
        parts.append(words(f"no live detail: {snapshot.unreachable}", "yellow"))
    slow_ranks = {slow.rank for slow in (status.progress or Progress()).slow_ranks or []}
    for section in (
        troubles.view(status),
        work.warnings(status, now),
        _progress(snapshot),
        work.saved(status, now),
        nodes.view(current),
        load.view(current, slow_ranks),
        nodes.spares(snapshot.spares(), "Spares" if job.spec.spare_nodes else "Other pods"),
        _attempts(status, now),
    ):
        if lines := list(section):
            parts += [Text(), *lines]
    return Group(*parts)


def _size(job: TrainingJob, current: int) -> str:
    wanted, ranks = job.spec.nodes, count(job.spec.procs, "rank")
    if job.status.is_final or current == wanted:
        return f"{count(current, 'node')} x {ranks}"
    if current < wanted:
        return f"{current} of {wanted} nodes x {ranks}"
    return f"{current} nodes x {ranks}, shrinking to {wanted}"


def chart(values: Sequence[float], from_zero: bool = False) -> str:
    """A sparkline of the values."""
    means = averaged(values)
    low, high = 0 if from_zero else min(means, default=0), max(means, default=0)
    # Halve each term, since the difference of two finite floats can overflow.
    shares = ((mean / 2 - low / 2) / (high / 2 - low / 2 or 1) for mean in means)
    return "".join(_BARS[round(max(share, 0) * (len(_BARS) - 1))] for share in shares)


def _progress(snapshot: Snapshot) -> Iterator[RenderableType]:
    progress, charts = snapshot.job.status.progress, snapshot.charts
    if not progress:
        return
    total = f" of {progress.total_steps:,}" if progress.total_steps else ""
    facts = [] if progress.step is None else [f"step {progress.step:,}{total}"]
    facts += [] if progress.seconds_left is None else [f"{time_left(progress.seconds_left)} left"]
    facts += [] if progress.goodput is None else [f"goodput {progress.goodput:.0%}"]
    facts += [f"charts cover {duration(charts.seconds)}"] if charts.series else []
    yield Text.assemble(("Progress", "bold"), "  ", ", ".join(facts))
    rate = {} if progress.steps_per_second is None else {STEP_RATE: progress.steps_per_second}
    # The coordinator's values are newer than the status's. Those of kept charts are only averages.
    live = {name: values[-1] for name, values in snapshot.trend.series.items() if values}
    latest = rate | (progress.metrics or {}) | live
    shown = {name: Text(f"{value:.4g}") for name, value in latest.items()}
    shown |= {name: Text("-") for name in charts.series if name not in shown}
    shown |= {name: Text("not finite", "bold red") for name in progress.not_finite or []}
    yield rows(
        (
            words(abridge(name, 24)),
            value,
            Text(chart(charts.series.get(name, ()), from_zero=name == STEP_RATE), "cyan"),
        )
        for name, value in shown.items()
    )


def _attempts(status: Status, now: float) -> Iterator[RenderableType]:
    lines, following = [], 0
    shows_steps = bool(status.progress and status.progress.goodput is not None)
    for failure in status.failures:
        lines += _gap(following, failure.attempt)
        what = _failure(failure, shows_steps)
        lines.append([Text(str(failure.attempt)), ago(failure.time, now), what])
        following = failure.attempt + 1
    if status.attempt is not None and status.attempt >= following:
        is_current = status.phase not in (Phase.PENDING, Phase.RESTARTING)
        last = terminal.phase(phase_of(status)) if is_current else Text("ended", "dim")
        lines += _gap(following, status.attempt)
        lines.append([Text(str(status.attempt)), ago(status.completion_time, now), last])
    if lines:
        started = Text(f"  the first began {ago(status.start_time, now)}", "dim")
        yield Text.assemble(("Attempts", "bold"), started if status.start_time else "")
        yield rows(lines)


def _gap(first: int, following: int) -> list[list[Text]]:
    """A row for the attempts from `first` up to `following`, of which status has no record.

    Status keeps only ten failures, and nothing of an attempt that was stopped on purpose.
    """
    label = str(first) if following == first + 1 else f"{first}-{following - 1}"
    what = Text("synced, suspended, resized, or no longer on record", "dim")
    return [[Text(label), Text(), what]] if first < following else []


def _failure(failure: Failure, shows_steps: bool) -> Text:
    text = Text.assemble(words(failure.cause, "red"), " ", words(failure.verdict()))
    if failure.recovery_seconds is not None:
        verb, warmth = "back" if shows_steps else "restarted", "warm" if failure.warm else "cold"
        text.append(f"\n{verb} in {failure.recovery_seconds:g} s, {warmth}", "dim")
    if resumed := resumption(failure):
        text.append(words(f"\n{resumed}", "yellow" if failure.lost_steps else "dim"))
    return text
