"""A slow rank and a loss that turns NaN, as kubectl and the commands show them."""

import re

import pytest

from tests.support import jobs, troubled


@pytest.mark.extended
def test_a_degraded_job_says_why_and_keeps_its_charts(user, ns, test_bed):
    job = ns.apply(jobs.script(troubled.SOURCE, nodes=2))
    ns.kubectl("wait", "--for=condition=Degraded", "tj/job", "--timeout=120s")
    [slow] = job.status["progress"]["slowRanks"]
    assert (slow["rank"], slow["nodeName"]) == (1, job.pod(1)["spec"]["nodeName"])
    assert re.search(troubled.SLOW, user("why", "job").stdout)
    assert "Degraded" in user("list").stdout
    headings, row = ns.kubectl("get", "tj", "-o", "wide").stdout.splitlines()
    assert (headings.split()[-1], row.split()[-1]) == ("DEGRADED", "True")
    job.until(lambda: re.search(r"rank 1 +█*▒+.* slow", user("status", "job").stdout))

    job.touch("diverge")
    assert job.reaches("Succeeded")["progress"]["notFinite"] == ["loss"]
    assert re.search(r"loss +not finite +█[▁-█]*▁", user("status", "job").stdout)
    job.until(lambda: "NotFinite" in dict(job.events()))
    for reason, line in ("SlowRank", troubled.SLOW), ("NotFinite", troubled.NOT_FINITE):
        [message] = [message for kind, message in job.events() if kind == reason]
        assert re.match(line, message)
