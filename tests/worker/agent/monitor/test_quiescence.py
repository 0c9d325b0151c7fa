"""When a rank counts as waiting, so that the triage need not wait for it."""

import os
import sys
from types import SimpleNamespace

import pytest

from rankwise.agent.monitor.probe_server import ProbedRank
from rankwise.agent.monitor.quiescence import is_quiescent
from rankwise.agent.process.process_tree import is_runnable
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.rank_state import RankActivity, RankState
from rankwise.protocol.samples import Hello, Sample
from tests.support.waiting import until

WAITS_FOR_A_BUSY_CHILD = """
import os
if os.fork():
    print("forked", flush=True)
    os.wait()
while True:
    pass
"""


@pytest.mark.parametrize("has_joined", [False, True])
def test_a_rank_that_waits_for_a_busy_child_is_still_at_work_while_it_starts(local, has_joined):
    pid = local.spawn(sys.executable, "-c", WAITS_FOR_A_BUSY_CHILD).logs("forked").process.pid
    until(lambda: not is_runnable(pid))
    sample = Sample(ProgressSample(), RankState(0, RankActivity.BUSY), has_joined=has_joined)
    probed = ProbedRank(Hello("", pid, 0, 2, os.getcwd()), sample, 0, 0)
    ranks = SimpleNamespace(is_draining=False, has_launcher=False, running={0: pid})
    assert is_quiescent(ranks, 1, [probed], failed=(), now=1) == has_joined
