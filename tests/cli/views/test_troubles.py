"""How `list`, `status` and `why` show how training is going."""

import io
import json

import pytest
from rich.console import Console

from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, Report
from rankwise.protocol.progress import NotFinite, Progress
from rankwise.protocol.queries import NodeView, Trend
from rankwise.protocol.readings import GpuReading, Readings
from rankwise.protocol.timings import SlowRank, TimeSplit
from rankwise_cli.client.snapshot import Snapshot
from rankwise_cli.output import as_json
from rankwise_cli.views import listing, status, why
from rankwise_operator.decide import progress
from rankwise_operator.decide import status as statuses
from tests.support.jobs import stored

GPU = GpuReading(0.97, 30 * 2**30, 40 * 2**30, 61)
HOT = GpuReading(1.0, 30 * 2**30, 40 * 2**30, 89, is_hot=True)


def shown(view, width=80):
    console = Console(file=io.StringIO(), width=width, markup=False)
    console.print(view)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def job_with(phase=Phase.RUNNING, reason="DataLoader", not_finite=(), **spec):
    seen = Progress(
        *(342, 2.0, 0.9, {"loss": 1.5, "lr": 0.01}),
        total_steps=1000,
        seconds_left=10_740,
        not_finite=not_finite,
        slow_ranks=(SlowRank(5, 2.4, "gpu-17", reason),),
        speed=0.417,
    )
    report = Report(phase, "all is well", History(0), seen, trend=Trend(600, {"loss": (9.0, 2.0)}))
    written = statuses.ongoing(progress.with_charts(stored(**spec), report), report, 0)
    return stored(status=written.manifest(), **spec)


def explained(job):
    return shown(why.view(why.explain(job, (), lambda *words: " ".join(words))), 200)


def test_why_says_what_a_slow_rank_costs_and_what_to_do():
    lines = explained(job_with())
    assert lines[0] == "job Degraded all is well"
    assert (
        "rank 5 on gpu-17 is 2.4 times slower than its peers, in its data loader; "
        "the job runs at 42% of its speed"
    ) in lines
    assert lines[-1].startswith("give the data loader more workers")
    assert "slowMachineSeconds" in explained(job_with(reason="GpuHeat"))[-1]
    assert "because of Later" in " ".join(explained(job_with(reason="Later")))


def test_why_speaks_of_a_finished_job_in_the_past():
    text = " ".join(explained(job_with(Phase.SUCCEEDED, not_finite=(NotFinite("loss", 3, 340),))))
    assert "loss became NaN or infinite on rank 3 at step 340" in text
    assert ("was 2.4 times" in text, "`logs --rank 3 job`" in text) == (True, True)
    assert "more workers" not in text


def test_list_shows_the_total_the_time_left_and_the_trouble():
    job = job_with(not_finite=(NotFinite("loss", 3, 340),))
    assert shown(listing.view([job], False, 60, 200), 200)[1].startswith(
        "job Degraded 1x1 0 342/1000 2h59m 60s loss became NaN or infinite on rank 3"
    )
    assert " not-finite 0.01 " in shown(listing.view([job], False, 60, 200, True), 200)[1]
    assert "LEFT" not in shown(listing.view([stored()], False, 60, 200))[0]


def test_a_metric_that_is_not_finite_keeps_its_chart_but_not_its_old_value():
    job = job_with(not_finite=(NotFinite("loss", 3, 340),))
    lines = shown(status.view(Snapshot(job, {}, {}, Trend(60, {"loss": (1.0, 7.0)})), 60))
    assert "loss not finite ▁█" in lines
    assert any("step 342 of 1,000, 2h59m left" in line for line in lines)


def test_a_finished_job_has_charts_and_its_last_values():
    snapshot = Snapshot(job_with(Phase.SUCCEEDED), {})
    assert "loss 1.5 █▁" in shown(status.view(snapshot, 60))
    assert snapshot.data()["live"]["trend"] == {"seconds": 600, "series": {"loss": (9.0, 2.0)}}


def snapshot_of(nodes, procs, gpus):
    def view(node):
        splits = tuple(
            TimeSplit(rank, 0.1, 0.14, 0) if rank == 5 else TimeSplit(rank, 0.1, 0.002, 0.138)
            for rank in range(node * procs, (node + 1) * procs)
        )
        readings = Readings((HOT if node == 1 else GPU, *(GPU,) * (gpus - 1))[:gpus])
        return NodeView(node, True, splits=splits, readings=readings)

    job = job_with(nodes=nodes, procsPerNode=procs)
    return Snapshot(job, {}, {node: view(node) for node in range(nodes)})


@pytest.mark.parametrize(("nodes", "rows"), [(2, 16), (4096, 6)])
def test_status_shows_the_slow_rank_and_the_hot_gpu_at_any_size(nodes, rows):
    lines = shown(status.view(snapshot_of(nodes, 8, 8), 60))
    assert "rank 5 █████▒▒▒▒▒▒▒ 100ms 140ms 0ms 97% 30/40GiB 61°C slow" in lines
    assert "rank 8 █████······· 100ms 2ms 138ms 100% 30/40GiB 89°C hot" in lines
    assert sum(line.startswith("rank") and "GiB" in line for line in lines) == rows
    assert ("median █████······· 100ms 2ms 138ms 97% 30/40GiB 61°C" in lines) == (nodes > 2)
    assert len(lines) < 52


def test_gpus_that_do_not_pair_up_with_ranks_have_rows_of_their_own():
    lines = shown(status.view(snapshot_of(2, 1, 2), 60))
    assert "rank 1 █████······· 100ms 2ms 138ms" in lines
    assert "node 1 GPU 0 100% 30/40GiB 89°C hot" in lines


def test_json_has_every_rank_and_gpu():
    node = json.loads(as_json(snapshot_of(2, 4, 4).data()))["live"]["nodes"][1]
    assert node["times"][1] == {"rank": 5, "work": 0.1, "loader": 0.14, "peers": 0}
    assert [gpu["celsius"] for gpu in node["gpu_readings"]] == [89, 61, 61, 61]


@pytest.mark.parametrize("seconds", [0.0, -1.0, 5e-324, 1e308])
def test_forged_times_and_readings_do_not_break_status(seconds):
    readings = Readings((GpuReading(seconds, -(2**62), 0, 2**62),), seconds)
    view = NodeView(0, True, splits=(TimeSplit(0, seconds, seconds, seconds),), readings=readings)
    lines = shown(status.view(Snapshot(job_with(), {}, {0: view}), 60))
    assert any(line.startswith("rank 0") for line in lines)
