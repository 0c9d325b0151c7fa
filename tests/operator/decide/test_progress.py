"""Slow ranks, metrics that are not finite and charts, from a report to status and events."""

from dataclasses import replace

import pytest

from rankwise.protocol.history import History
from rankwise.protocol.identity import Assignment
from rankwise.protocol.messages import Phase, Report
from rankwise.protocol.progress import NotFinite, Progress
from rankwise.protocol.queries import Trend
from rankwise.protocol.timings import SlowRank
from rankwise_operator.controller.metrics import Jobs
from rankwise_operator.controller.queue import Key
from rankwise_operator.decide import progress, status, steps
from rankwise_operator.decide.outcome import Outcome
from tests.support.jobs import stored

HEALTHY = Progress(342, 2.0, 0.9, {"loss": 1.5}, total_steps=1000, seconds_left=329)
SLOW = replace(HEALTHY, slow_ranks=(SlowRank(5, 2.4, "gpu-17", "DataLoader"),), speed=0.417)
BOTH = replace(SLOW, not_finite=(NotFinite("loss", 3, 340),))
SLOW_LINE = (
    "rank 5 on gpu-17 is 2.4 times slower than its peers, in its data loader; "
    "the job runs at 42% of its speed"
)
NAN_LINE = "loss became NaN or infinite on rank 3 at step 340"


def report(seen, phase=Phase.RUNNING, attempt=0, **fields):
    return Report(phase, "m", History(attempt), seen, **fields)


def after(*reports):
    """The job once each report has been written, and the warning events on the way."""
    job, events = stored(nodes=2, procsPerNode=4), []
    for now, one in enumerate(reports):
        new = status.ongoing(progress.with_charts(job, one), one, now)
        events += [(e.reason, e.message) for e in status.events(job.status, new) if e.warning]
        job = stored(nodes=2, procsPerNode=4, status=new.manifest())
    return job, events


def degraded(written):
    found = [one for one in written.conditions if one.type == "Degraded"]
    return found and (found[0].status, found[0].reason, found[0].message)


def test_each_trouble_is_one_event_and_the_condition_follows_them():
    worse = replace(SLOW, slow_ranks=(replace(SLOW.slow_ranks[0], factor=3.0),))
    assert not degraded(after(report(HEALTHY))[0].status)
    job, events = after(report(HEALTHY), report(SLOW), report(worse), report(BOTH), report(BOTH))
    assert events == [("SlowRank", SLOW_LINE), ("NotFinite", NAN_LINE)]
    assert degraded(job.status) == ("True", "NotFinite", f"{NAN_LINE}; {SLOW_LINE}")
    written = job.status.progress.manifest()
    assert written["slowRanks"] == [
        {"rank": 5, "nodeName": "gpu-17", "factor": 2.4, "reason": "DataLoader"}
    ]
    assert (written["notFinite"], "metrics" in written) == (["loss"], False)
    assert (written["totalSteps"], written["secondsLeft"]) == (1000, 329)
    assert degraded(after(report(BOTH), report(HEALTHY))[0].status) == ("False", "Running", "")


def test_an_operator_that_has_yet_to_reach_the_coordinator_repeats_no_event():
    job, events = after(report(BOTH), report(None), report(BOTH))
    assert (len(events), job.status) == (2, after(report(BOTH))[0].status)


def test_ranks_that_take_turns_in_a_full_list_are_no_news():
    def slow(first):
        return replace(SLOW, slow_ranks=tuple(SlowRank(first + n, 2.0) for n in range(8)))

    job, events = after(report(slow(0)), report(slow(4)), report(slow(9)))
    assert len(events) == 8
    assert degraded(job.status)[2].endswith("; 7 more ranks likewise")


@pytest.mark.parametrize(
    ("following", "not_finite"),
    [
        (report(BOTH, Phase.RESTARTING), ["loss"]),
        (report(None, Phase.RESTARTING), ["loss"]),
        (report(None, attempt=1), None),
    ],
)
def test_an_attempt_that_has_ended_leaves_no_alarm(following, not_finite):
    written = after(report(BOTH), following)[0].status
    shown = written.progress
    assert (shown.slow_ranks, shown.speed, shown.seconds_left) == (None, None, None)
    assert (shown.not_finite, degraded(written)[0]) == (not_finite, "False")


def test_a_suspended_job_raises_no_alarm_and_keeps_its_charts():
    running, _ = after(report(BOTH))
    job = stored(suspend=True, status=running.status.manifest())
    last = report(BOTH, trend=Trend(60, {"loss": (2.0, 1.5)}))
    written = steps.next_step(job, [], steps.CoordinatorView(last, True), 9).status
    assert (written.phase, degraded(written)[0]) == ("Suspended", "False")
    assert (written.progress.slow_ranks, written.progress.seconds_left) == (None, None)
    assert written.charts.manifest() == {"seconds": 60, "series": {"loss": "2 1.5"}}


@pytest.mark.parametrize(
    ("last", "condition"),
    [(SLOW, ("False", "Completed", "")), (BOTH, ("True", "NotFinite", NAN_LINE))],
)
def test_a_finished_job_is_degraded_only_by_a_metric(last, condition):
    job, _ = after(report(last, trend=Trend(60, {"loss": (2.0,)})), report(last, trend=Trend()))
    outcome = Outcome(Phase.SUCCEEDED, "Completed", "done", progress=replace(last, slow_ranks=()))
    written = status.ended(job, outcome, History(0), 9)
    assert (degraded(written), written.conditions[-1].type) == (condition, "Succeeded")
    assert (written.progress.slow_ranks[0].rank, written.progress.speed) == (5, 0.417)
    assert (written.progress.seconds_left, written.charts.series) == (None, {"loss": "2"})
    assert [event.reason for event in status.events(job.status, written)] == ["Succeeded"]


def test_status_stays_bounded_and_clean_whatever_4096_nodes_report():
    ranks, junk = range(4096 * 8), "\x1b[2J\n\ud800" + "x" * 300
    forged = Progress(
        metrics={f"{n}m{junk}": -1.2345678e-300 for n in range(4096)},
        total_steps=-5,
        seconds_left=2**62,
        not_finite=tuple(NotFinite(f"{n}{junk}", n, 2**62) for n in ranks),
        slow_ranks=tuple(SlowRank(n, 1e308, junk, junk) for n in ranks),
        speed=-7.0,
    )
    trend = Trend(1e308, {f"{n}{junk}": (-1.2345678e-300,) * 500 for n in range(4096)})
    job, events = after(report(forged, trend=trend, assignment=Assignment(4096, 8)))
    shown, text = job.status.progress, job.status.model_dump_json(exclude_none=True)
    assert (len(shown.slow_ranks), len(shown.not_finite), len(events)) == (8, 8, 16)
    assert (shown.speed, shown.slow_ranks[0].factor, shown.total_steps) == (0, 1000, 0)
    assert len(text) < 17_000
    assert not any(escape in text for escape in ("\\u001b", "\\n"))
    assert all(len(message) < 1000 for message in (degraded(job.status)[2], *dict(events).values()))


@pytest.mark.parametrize(("phase", "alarm"), [(Phase.RUNNING, 1), (Phase.RESTARTING, 0)])
def test_the_gauges_that_alerts_use_are_set_only_while_the_job_runs(phase, alarm):
    jobs = Jobs()
    jobs.update(Key("ns", "job"), after(report(BOTH, phase))[0], [])
    values = {sample.name: sample.value for family in jobs.collect() for sample in family.samples}
    names = "degraded", "slow_ranks", "not_finite_metrics", "total_steps"
    assert [values[f"rankwise_job_{name}"] for name in names] == [alarm, alarm, alarm, 1000]
    assert values.get("rankwise_job_speed") == (0.417 if alarm else None)
