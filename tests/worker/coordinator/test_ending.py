from dataclasses import replace

import pytest

from rankwise.coordinator import announcements
from rankwise.protocol.messages import Action
from rankwise.protocol.outputs import WrittenFiles
from rankwise.protocol.revisions import Revision
from rankwise.protocol.verdict import Cause, Verdict
from tests.support.coordinator import CRASH, Job, running

COPYING = WrittenFiles(is_pending=True)


def held(**policy):
    job = running(max_restarts=0, **{"hold_seconds": 100} | policy)
    job.says(1, failure=CRASH)
    job.says(0)
    return job


def edit(job, **policy):
    job.follow(replace(job.policy, **policy))


def test_a_hold_ends_in_the_failure_that_it_has_put_off():
    job = held()
    job.passes(99)
    assert job.doing == (Action.STOP, 0)
    assert job.history.current_hold
    job.passes(1)
    assert (job.doing, job.history.restarts) == ((Action.FAIL, 0), 0)
    assert job.outcome.message == held(hold_seconds=0).outcome.message


def test_a_hold_can_be_made_longer_or_ended():
    job = held()
    edit(job, hold_seconds=500)
    job.passes(400)
    assert job.doing == (Action.STOP, 0)
    edit(job, hold_seconds=0)
    job.passes(0)
    assert job.doing == (Action.FAIL, 0)


def test_a_revision_ends_a_hold_and_the_next_failure_begins_another():
    job = held()
    job.passes(90)
    for node in (0, 1):
        job.says(node, revision=Revision(1))
    assert (job.doing, job.history.current_hold) == ((Action.RUN, 1), None)
    job.says(1, failure=CRASH, revision=Revision(1))
    job.says(0, revision=Revision(1))
    job.passes(90)
    assert (job.doing, job.history.restarts) == ((Action.STOP, 1), 0)


def test_the_next_coordinator_keeps_the_hold_to_its_end():
    job = Job(held().history.brief(), max_restarts=0, hold_seconds=100)
    for node in (0, 1):
        job.arrives(node)
    job.passes(99)
    assert job.doing == (Action.STOP, 0)
    job.passes(1)
    assert job.doing == (Action.FAIL, 0)


def test_a_fault_of_the_cluster_is_not_held():
    job = running(max_disruptions=0, hold_seconds=100)
    job.says(1, failure=Verdict(Cause.DISRUPTED, "evicted"))
    job.says(0)
    assert job.doing == (Action.FAIL, 0)


@pytest.mark.parametrize(
    ("end", "action"), [({"done": True}, Action.SUCCEED), ({"failure": CRASH}, Action.FAIL)]
)
def test_the_outcome_waits_for_the_copy_and_then_for_the_fetch(end, action):
    job = running(max_restarts=0, fetch_seconds=60, hang_timeout_seconds=5)
    job.says(1, **end)
    job.says(0, **end, written_files=COPYING)
    for _ in range(100):
        job.passes(10)
    assert (job.outcome, job.report().waiting_reason) == (None, None)
    assert job.report().message.endswith("copying its files")
    job.says(0, **end, written_files=WrittenFiles(unkept=1, example="model.pt"))
    job.passes(59)
    assert (job.outcome, job.report().waiting_reason) == (None, "AwaitingFetch")
    edit(job, fetch_seconds=0)
    job.passes(0)
    assert (job.doing, job.outcome.warnings) == ((action, 0), ())


def test_ranks_that_have_finished_are_shown_so_while_their_pods_stay():
    job = running(fetch_seconds=600)
    job.says(0, busy=True, done=True)
    assert [announcements.view(job, pod).activities for pod in (0, 1)] == [("Exited",), ("Moving",)]


def test_a_restart_does_not_wait_for_a_copy():
    job = running()
    job.says(1, failure=CRASH, written_files=COPYING)
    job.says(0, written_files=COPYING)
    assert job.doing == (Action.RUN, 1)


def test_a_success_is_announced_before_the_coordinators_pod_goes():
    job = running(fetch_seconds=600)
    for node in (0, 1):
        job.says(node, done=True, written_files=COPYING)
    job.says(0, done=True, written_files=COPYING, leaving_in=30)
    assert job.doing == (Action.SUCCEED, 0)


def test_a_job_that_ends_with_files_in_its_pods_says_so():
    job = running()
    job.says(0, done=True, written_files=WrittenFiles(unkept=2, example="model.pt"))
    job.says(1, done=True, written_files=WrittenFiles(unkept=1, example="b", problem="it is full"))
    warnings = {one.reason: one.message for one in job.outcome.warnings}
    assert warnings["FilesNotKept"].startswith("the job wrote 3 files, such as model.pt, to")
    assert warnings["OutputFailed"] == "pod 1: it is full"
