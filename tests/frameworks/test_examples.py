"""Scripts that have never heard of Rankwise, on 2 nodes x 2 ranks."""

import re

import pytest

from tests.support import jobs

EXAMPLES = sorted(path.name for path in (jobs.ROOT / "examples" / "frameworks").glob("*.yaml"))
# tests/local/test_launch_scripts.py runs such scripts too.
MARKS = {"torchrun-script.yaml": pytest.mark.extended}


@pytest.mark.parametrize("name", [pytest.param(one, marks=MARKS.get(one, ())) for one in EXAMPLES])
def test_four_distinct_ranks_train_one_model(local, name):
    job = jobs.example(f"frameworks/{name}")
    assert "rankwise" not in str(job["spec"]["files"]).lower()
    run = local.run(job)

    # A PerNode launcher's ranks share one pipe, so their lines can run together.
    ends = re.findall(r"rank (\d) of (\d) checksum ([-\d.e]+)", run.output)
    assert sorted((rank, size) for rank, size, _ in ends) == [(rank, "4") for rank in "0123"]
    assert len({checksum for *_, checksum in ends}) == 1
    losses = [float(loss) for loss in re.findall(r"step \d+ loss ([\d.]+)", run.output)]
    assert losses[-1] < losses[0] / 2
    assert run.status["attempt"] == 0
