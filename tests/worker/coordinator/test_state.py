"""The state machine, in virtual time."""

import pytest

from rankwise.coordinator.triage import SURVEY_SECONDS
from rankwise.protocol.history import PROGRESS_SECONDS, History, Policy
from rankwise.protocol.messages import RUNNING_PREPARE, Action, Phase, Predecessor, Store, Triage
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.timing import FENCE_MARGIN_SECONDS, LEASE_SECONDS
from rankwise.protocol.verdict import Cause, SecondaryFailure, Verdict
from tests.support.coordinator import CRASH, Job, running

FENCE = LEASE_SECONDS + Policy().stop_grace_seconds + FENCE_MARGIN_SECONDS
ECHO = Verdict(
    Cause.EXIT_CODE, "Connection closed by peer", rank=0, secondary=SecondaryFailure.LOST_PEER
)
OOM = Verdict(Cause.HOST_OUT_OF_MEMORY, "killed for memory", node_index=1)
EVICTED = Verdict(Cause.DISRUPTED, "evicted", node_index=1)


def test_the_first_attempt_waits_for_every_node():
    job = Job()
    job.arrives(1)
    assert (job.doing, job.report().message) == ((Action.STOP, -1), "waiting for node 0")
    job.arrives(0)
    assert (job.doing, job.order().store) == ((Action.RUN, 0), Store(1234))


def test_success_needs_every_node():
    job = running()
    job.says(0, busy=True, done=True)
    assert job.outcome is None
    job.says(1, busy=True, done=True)
    assert job.order().action == Action.SUCCEED


def test_a_restart_waits_for_every_rank_and_ignores_late_words():
    job = running()
    job.says(1, busy=True, failure=CRASH)
    job.says(1, failure=CRASH)
    job.says(0, busy=True, finished_triage=Triage.QUIESCE)
    job.says(0, attempt=-1)
    assert job.doing == (Action.STOP, 0)
    job.says(0, done=True)
    assert job.doing == (Action.RUN, 1)
    job.says(1, attempt=0, failure=CRASH)
    assert (job.doing, job.history.restarts) == ((Action.RUN, 1), 1)


def test_an_echo_waits_for_its_cause_but_not_for_ever():
    job = running()
    job.says(0, busy=True, failure=ECHO)
    assert job.doing == (Action.RUN, 0)
    job.says(1, failure=CRASH)
    job.says(0, failure=ECHO)
    assert job.history.last_failure.rank == 1

    job.says(0, busy=True, failure=ECHO)
    job.passes(SURVEY_SECONDS - 1)
    assert (job.doing, job.order().triage) == ((Action.RUN, 1), Triage.SURVEY)
    job.passes(1)
    assert job.doing == (Action.STOP, 1)


def test_a_dropped_connection_causes_no_restart():
    job = running()
    job.disconnect(1)
    job.passes(LEASE_SECONDS - 1, beating=[0])
    job.arrives(1, attempt=0, busy=True)
    job.passes(LEASE_SECONDS - 1)
    assert job.doing == (Action.RUN, 0)


def test_a_silent_nodes_ranks_are_waited_out_before_the_next_attempt():
    job = running()
    job.passes(LEASE_SECONDS, beating=[0])
    assert job.doing == (Action.STOP, 0)
    job.says(0)
    job.arrives(1, incarnation=1, predecessor=Predecessor(EVICTED, gone=False))
    job.passes(FENCE - LEASE_SECONDS - 0.1)
    assert job.doing == (Action.STOP, 0)
    job.passes(0.1)
    assert (job.doing, job.history.restarts, job.history.disruptions) == ((Action.RUN, 1), 0, 1)


def test_a_dead_pod_is_the_cause_even_if_its_peers_fail_first():
    job = running()
    job.says(0, failure=CRASH)
    job.passes(10 * FENCE, beating=[0])  # the replacement is slow to start
    assert "no word from node 1" in job.report().message
    job.arrives(1, incarnation=1, predecessor=Predecessor(OOM, gone=True))
    assert (job.doing, job.history.restarts) == ((Action.RUN, 1), 1)
    assert job.history.last_failure.cause == Cause.HOST_OUT_OF_MEMORY


def test_a_replaced_agent_can_never_rejoin():
    job = running()
    job.arrives(1, incarnation=1)
    assert "newer agent" in job.arrives(1, incarnation=0, attempt=0, busy=True)
    assert "no node 2" in job.arrives(2)


def test_losing_a_node_whose_ranks_have_finished_harms_nothing():
    job = running()
    job.says(1, busy=True, done=True)
    job.passes(FENCE, beating=[0])
    job.arrives(1, incarnation=1, predecessor=Predecessor(EVICTED, gone=True))
    assert not job.applies_to(job.order(), 1)
    job.says(0, busy=True, done=True)
    assert job.outcome.phase == Phase.SUCCEEDED


def test_a_pod_that_is_told_to_stop_gives_every_node_its_grace():
    job = running()
    job.says(1, busy=True, failure=EVICTED, leaving_in=40)
    assert (job.doing, job.order().grace) == ((Action.STOP, 0), 40)
    job.says(1, failure=EVICTED, leaving_in=40)
    job.says(0)
    assert (job.doing, job.report().message) == ((Action.STOP, 0), "waiting for node 1")


@pytest.mark.parametrize("gone", [True, False])
def test_a_new_coordinator_takes_the_counts_from_the_other_agents(gone):
    job = Job(History(attempt=1, restarts=1))
    job.arrives(0, incarnation=1, predecessor=Predecessor(OOM, gone))
    job.arrives(1, attempt=2, busy=True, history=History(attempt=2, restarts=2))
    assert job.doing == (Action.STOP, 2)
    job.says(1)
    if not gone:
        job.passes(FENCE - 1)
        assert job.doing == (Action.STOP, 2)
        job.passes(1)
    assert (job.doing, job.history.restarts) == ((Action.RUN, 3), 3)


def test_progress_forgives_disruptions():
    job = running(max_disruptions=1)
    job.says(0, busy=True)
    for incarnation, seconds in enumerate([0, PROGRESS_SECONDS, PROGRESS_SECONDS - 1], start=1):
        assert job.outcome is None
        job.passes(seconds)
        job.arrives(1, incarnation, Predecessor(EVICTED, gone=True))
        job.says(0)
    assert job.outcome.message.startswith("too many disruptions")
    assert job.history.attempt == 2


@pytest.mark.parametrize(
    ("step", "lasted", "limit"), [(7, 5, 0.5), (None, 1, 2), (None, 60, 10), (None, 600, 0.5)]
)
def test_ranks_that_may_fail_alike_are_waited_for_only_so_long(step, lasted, limit):
    job = running()
    job.observe(0, ProgressSample(step=step), job.now)
    job.passes(lasted)
    job.says(1, busy=True, failure=CRASH)
    job.passes(limit - 0.25)
    assert job.doing == (Action.RUN, 0)
    job.passes(0.25)
    assert job.doing == (Action.STOP, 0)


def test_a_node_0_that_was_cut_off_is_waited_out_even_between_attempts():
    job = Job()
    job.arrives(0, incarnation=1, predecessor=Predecessor(EVICTED, gone=False))
    job.arrives(1)
    job.passes(FENCE - 1)
    assert "waiting until node 0's former pod" in job.report().message
    job.passes(1)
    assert job.doing == (Action.RUN, 0)


def test_the_report_has_a_typed_reason_while_a_node_runs_prepare():
    job = Job()
    job.arrives(0, preparing=RUNNING_PREPARE)
    assert job.report().waiting_reason == "Preparing"
    job.says(0, preparing="checking its hardware")
    assert job.report().waiting_reason is None
