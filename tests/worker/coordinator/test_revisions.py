from dataclasses import replace

import pytest

from rankwise.coordinator.snapshots.planner import SnapshotPlanner
from rankwise.coordinator.work import Warnings
from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.history import History
from rankwise.protocol.messages import Action
from rankwise.protocol.revisions import Revision
from rankwise.protocol.snapshots import Checkpoint, Copy, Listing, Peer, Snapshot, SnapshotReport
from tests.support.coordinator import CRASH, Job, running

NEW, NEWER = Revision(1, "new"), Revision(2, "newer")


def ask_for(job, revision):
    job.follow(replace(job.policy, revision=revision))


def test_an_attempt_runs_on_until_all_of_its_pods_have_the_new_code():
    job = running(max_restarts=0)
    ask_for(job, NEW)
    job.says(0, busy=True, revision=NEW)
    job.passes(5)
    assert (job.doing, job.order().revision) == ((Action.RUN, 0), NEW)
    assert "waiting for revision 1 to reach pod 1" in job.report().message
    job.says(1, busy=True, revision=NEW)
    assert (job.doing, job.order().is_planned, job.order().grace) == ((Action.STOP, 0), True, 30)
    for node in (0, 1):
        job.says(node, revision=NEW)
    assert job.doing == (Action.RUN, 1)
    assert (job.history.revision, job.history.restarts, job.history.failures) == (1, 0, ())
    assert History().merge(job.history.brief()).work.revised_attempt == 1


def test_code_that_no_pod_can_unpack_changes_nothing_even_after_a_failure():
    job = running()
    ask_for(job, NEW)
    job.says(0, busy=True, code_problem="no space left")
    assert "pod 0 cannot take revision 1: no space left" in job.report().message
    job.says(1, failure=CRASH)
    job.says(0)
    assert (job.doing, job.history.revision) == ((Action.RUN, 1), 0)


def test_a_pod_that_comes_with_newer_code_makes_the_others_get_it():
    job = Job()
    job.arrives(0, revision=NEW)
    job.arrives(1, revision=NEWER)
    assert (job.doing, job.order().revision) == ((Action.STOP, -1), NEWER)
    assert job.revisions.holders("newer") == [1]
    job.says(0, revision=NEWER)
    assert (job.doing, job.history.revision) == ((Action.RUN, 0), 2)


def test_a_job_never_goes_back_to_earlier_code():
    job = Job(History(attempt=3, suspended=3, revision=2))
    for node in (0, 1):
        job.arrives(node, revision=NEW)
    job.passes(60)
    assert job.doing == (Action.STOP, 3)


def test_a_job_that_has_begun_to_finish_is_not_restarted():
    job = running()
    job.says(0, done=True, revision=NEW)
    job.says(1, busy=True, revision=NEW)
    assert job.doing == (Action.RUN, 0)
    job.says(1, done=True, revision=NEW)
    assert job.doing == (Action.SUCCEED, 0)


@pytest.mark.parametrize("max_restarts", [0, 9])
def test_a_fix_waits_for_no_back_off_and_saves_a_job_that_was_about_to_fail(max_restarts):
    job = running(max_restarts=max_restarts)
    job.accounts.history = replace(job.history, streak=3)
    job.says(1, failure=CRASH)
    ask_for(job, NEW)
    job.says(0)
    assert job.doing == (Action.STOP, 0)
    for node in (0, 1):
        job.says(node, revision=NEW)
    assert (job.doing, job.history.streak) == ((Action.RUN, 1), 0)


@pytest.mark.parametrize(("revised", "goes_back"), [(0, True), (1, False)])
def test_a_bug_in_new_code_does_not_cost_the_job_its_latest_snapshot(revised, goes_back):
    snapshot, earlier = Snapshot(0, 9, 90, 0, nodes=1), Snapshot(0, 1, 10, 0, nodes=1)
    listing = Listing(own=(Checkpoint("/earlier", earlier),))
    planner = SnapshotPlanner(CheckpointConfig("/"), warnings := Warnings())
    for attempt in (1, 2):
        planner.begin_attempt(attempt, {0: None}, None)
        report = SnapshotReport(attempt, Peer(0, "", 0), (Copy(0, snapshot),), listing=listing)
        planner.update(0, report)
        planner.advance(0)
        assert planner.order(0).restore.snapshot == snapshot
        planner.update(0, replace(report, step=90))
        planner.end_attempt(CRASH, revised)
    assert ("RolledBack" in warnings) == goes_back
