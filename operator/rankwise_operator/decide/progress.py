"""What status says of how training is going: its progress, its troubles and its charts.

A job can forge its report, so every text, list and number is cleaned and limited here.
"""

import itertools
from collections.abc import Iterator

from rankwise.protocol import progress as worker
from rankwise.protocol import timings
from rankwise.protocol.messages import FINAL_PHASES, Phase, Report
from rankwise.protocol.progress import MAX_METRICS, MAX_NOT_FINITE, METRIC_NAME_BYTES
from rankwise.protocol.queries import CHART_POINTS, MAX_SERIES
from rankwise.protocol.troubles import describe_not_finite, describe_slow_rank
from rankwise.text import count, one_line
from rankwise_operator.api.base import MAX_INT
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Charts, NotFinite, Progress, SlowRank, Status

# The reasons of the condition `Degraded`, and of its events.
SLOW_RANK, NOT_FINITE = "SlowRank", "NotFinite"
MAX_FACTOR = 1000.0

_OF_SLOWNESS = {"slow_ranks": None, "speed": None}
_OF_NOT_FINITE = {"not_finite": None, "not_finite_since": None}


def shown(old: Status, report: Report) -> Progress | None:
    """The report's progress or else the last known, without what has ceased to be true."""
    progress = _cleaned(report.progress) if report.progress else old.progress
    if not progress:
        return None
    is_same_attempt = report.history.attempt <= (old.attempt or 0)
    changes: dict[str, object] = {}
    if not (report.progress or is_same_attempt):
        changes |= _OF_SLOWNESS | _OF_NOT_FINITE | {"seconds_left": None}
    if report.phase in FINAL_PHASES:
        changes["seconds_left"] = None
        # The outcome names no slow ranks, but the last ones explain the rate that it has.
        if old.progress and is_same_attempt and not progress.slow_ranks:
            changes |= {name: getattr(old.progress, name) for name in _OF_SLOWNESS}
    elif report.phase != Phase.RUNNING or report.is_stalled:
        changes |= _OF_SLOWNESS | {"seconds_left": None}
    return progress.model_copy(update=changes)


def degradation(progress: Progress | None, phase: str) -> tuple[str, str] | None:
    """The reason and the message of `Degraded`, if it is true.

    A job that has ended with a metric that is not finite stays so, since its result is in doubt.
    """
    if not progress or (phase != Phase.RUNNING and phase not in FINAL_PHASES):
        return None
    metrics = not_finite_lines(progress)
    ranks = slow_rank_lines(progress) if phase == Phase.RUNNING else []
    parts = [*_first_of(metrics, "more metric"), *_first_of(ranks, "more rank")]
    return (NOT_FINITE if metrics else SLOW_RANK, "; ".join(parts)) if parts else None


def _first_of(lines: list[str], noun: str) -> list[str]:
    if len(lines) < 2:
        return lines
    return [lines[0], f"{count(len(lines) - 1, noun)} likewise"]


def not_finite_lines(progress: Progress) -> list[str]:
    return [
        describe_not_finite(worker.NotFinite(one.name, one.rank, one.step))
        for one in progress.not_finite_since or []
    ]


def slow_rank_lines(progress: Progress, is_past: bool = False) -> list[str]:
    """The slowest comes first. It sets the job's pace, so its line also gives the cost."""
    return [
        describe_slow_rank(
            timings.SlowRank(one.rank, one.factor, one.node_name, one.reason),
            None if place else progress.speed,
            is_past,
        )
        for place, one in enumerate(progress.slow_ranks or [])
    ]


def new_troubles(old: Status, new: Status) -> Iterator[tuple[str, str]]:
    """The reason and the message of an event for each trouble that only the new status has."""
    now, before = new.progress or Progress(), old.progress or Progress()
    if old.attempt != new.attempt:
        before = Progress()
    for metric, line in zip(now.not_finite_since or [], not_finite_lines(now), strict=True):
        if metric.name not in (before.not_finite or []):
            yield NOT_FINITE, line
    known = {one.rank for one in before.slow_ranks or []}
    # Where more ranks are slow than the list holds, they take turns in it, which is no news.
    if new.phase == Phase.RUNNING and len(known) < timings.MAX_SLOW_RANKS:
        for slow, line in zip(now.slow_ranks or [], slow_rank_lines(now), strict=True):
            if slow.rank not in known:
                yield SLOW_RANK, line


def with_charts(job: TrainingJob, report: Report | None) -> TrainingJob:
    """The job with the report's charts, which every status that is made from it then keeps."""
    if not (report and report.trend and report.trend.series):
        return job
    series = {
        _name(name): " ".join(f"{value:.4g}" for value in values[:CHART_POINTS])
        for name, values in itertools.islice(report.trend.series.items(), MAX_SERIES)
    }
    charts = Charts(seconds=_limited(round(report.trend.seconds)), series=series)
    return job.model_copy(update={"status": job.status.model_copy(update={"charts": charts})})


def _cleaned(progress: worker.Progress) -> Progress:
    not_finite = {
        _name(one.name): NotFinite(name=_name(one.name), rank=one.rank, step=one.step)
        for one in progress.not_finite[:MAX_NOT_FINITE]
    }
    metrics = {
        _name(name): value
        for name, value in itertools.islice(progress.metrics.items(), MAX_METRICS)
        if _name(name) not in not_finite
    }
    slow = {one.rank: _slow_rank(one) for one in progress.slow_ranks[: timings.MAX_SLOW_RANKS]}
    speed, left = progress.speed, progress.seconds_left
    return Progress(
        step=progress.step,
        total_steps=progress.total_steps and max(progress.total_steps, 0),
        seconds_left=left and _limited(left),
        steps_per_second=progress.steps_per_second,
        goodput=progress.goodput,
        metrics=metrics or None,
        not_finite=list(not_finite) or None,
        not_finite_since=list(not_finite.values()) or None,
        slow_ranks=list(slow.values()) or None,
        speed=round(min(max(speed, 0), 1), 3) if slow and speed is not None else None,
    )


def _slow_rank(slow: timings.SlowRank) -> SlowRank:
    return SlowRank(
        rank=slow.rank,
        node_name=slow.node_name and one_line(slow.node_name, 253),
        factor=round(min(max(slow.factor, 1), MAX_FACTOR), 2),
        reason=slow.reason and one_line(slow.reason, 63),
    )


def _name(name: str) -> str:
    return one_line(name, METRIC_NAME_BYTES)


def _limited(seconds: int) -> int:
    return min(max(seconds, 0), MAX_INT)
