"""A slow rank and a loss that turns NaN, from real ranks to the log and the status."""

import re

import pytest

from rankwise.protocol.queries import NodeView, Query, Trend
from tests.local.test_status_and_stacks import ask
from tests.support import jobs, troubled
from tests.support.waiting import until


def test_a_job_that_ends_with_a_nan_says_so_and_keeps_its_charts(local):
    source = """
        import itertools, rankwise
        print("up")
        for step in itertools.count(1):
            if os.path.exists(os.environ["DIVERGE"]):
                break
            rankwise.report(step, loss=1 / step)
            time.sleep(0.05)
        rankwise.report(1_000_000, loss=float("nan"))
    """
    diverge = local.folder / "diverge"
    run = local.start(jobs.script(source), DIVERGE=str(diverge)).wait_for("up")

    def has_fallen():
        [trend] = (answer for answer in ask(local, run, Query()) if type(answer) is Trend)
        return len(set(trend.series.get("loss", ()))) > 1

    until(has_fallen, 60, lambda: run.output)
    diverge.touch()
    status = run.finish().status
    line = "loss became NaN or infinite on rank 0 at step 1000000"
    assert run.output.count(f"warning: {line}") == 1, run.output
    assert f"warning (NotFinite): {line}" in run.output
    assert (status["progress"]["notFinite"], "metrics" in status["progress"]) == (["loss"], False)
    assert ("Degraded", "True") in [(one["type"], one["status"]) for one in status["conditions"]]
    losses = list(map(float, status["charts"]["series"]["loss"].split()))
    assert losses[0] > losses[-1] > 0


@pytest.mark.extended
def test_each_trouble_is_said_once_and_the_result_keeps_it(local):
    diverge = local.folder / "diverge"
    run = local.start(jobs.script(troubled.SOURCE, nodes=2), DIVERGE=str(diverge))
    run.logs("slower than its peers")
    quick, slow = (view.splits[0] for view in ask(local, run, Query()) if type(view) is NodeView)
    assert (quick.peers > quick.loader, slow.loader > slow.peers) == (True, True)
    diverge.touch()
    status = run.finish().status

    for line in troubled.SLOW, troubled.NOT_FINITE:
        assert len(re.findall(f"warning: {line}", run.output)) == 1, run.output
    progress = status["progress"]
    assert (progress["notFinite"], "metrics" in progress) == (["loss"], False)
    assert [(one["rank"], one["reason"]) for one in progress["slowRanks"]] == [(1, "DataLoader")]
