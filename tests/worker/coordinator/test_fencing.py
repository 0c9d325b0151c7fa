"""When a coordinator takes ranks for gone, and when it stops its own."""

import pytest

from rankwise.protocol.history import Policy
from rankwise.protocol.messages import Action, Predecessor
from rankwise.protocol.verdict import Cause, Verdict
from tests.support.coordinator import running


@pytest.mark.parametrize(
    ("is_observed", "leaving_in", "action"),
    [(False, None, Action.STOP), (True, None, Action.RUN), (False, 30, Action.RUN)],
    ids=["nobody answers", "the operator answers", "the peer said that it was leaving"],
)
def test_node_0_stops_its_last_work_only_if_it_may_have_been_replaced(
    is_observed, leaving_in, action
):
    job = running(machines="ab")
    job.says(1, busy=True, done=True, leaving_in=leaving_in)
    for _ in range(16):
        if is_observed:
            job.observer_heartbeat(job.now)
        job.passes(1, beating=[0])
    assert (job.order().action, job.order().is_cut_off) == (action, action == Action.STOP)


def test_lowering_the_stop_grace_does_not_shorten_the_wait_for_a_node_that_is_cut_off():
    job = running(stop_grace_seconds=60)
    job.policy = Policy(stop_grace_seconds=1)
    job.arrives(1, incarnation=1, predecessor=Predecessor(Verdict(Cause.NODE_LOST), gone=False))
    job.says(0, busy=False)
    job.passes(15 + 60 + 2)
    assert job.doing == (Action.STOP, 0)
    job.passes(1)
    assert job.doing == (Action.RUN, 1)
