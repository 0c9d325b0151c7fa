"""Each faulty script once, on real Gloo ranks. `make soak` runs each 20 times."""

import pytest

from tests.faults.corpus import FAULTS, NODES, PROCS


def pytest_generate_tests(metafunc):
    rounds = range(metafunc.config.getoption("--rounds"))
    cases = [
        pytest.param(fault, (index + turn) % (NODES * PROCS), id=f"{name}-{turn}")
        for turn in rounds
        for index, (name, fault) in enumerate(FAULTS.items())
    ]
    metafunc.parametrize(("fault", "culprit"), cases)


def test_the_verdict_has_the_cause_the_rank_and_the_line(local, fault, culprit):
    fault.check(local.run(fault.job(culprit), code=1).status, culprit)
