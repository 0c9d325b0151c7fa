import math

import pytest

from rankwise_operator.decide import times
from rankwise_operator.decide.cleanup import cleanup, cleanup_actions, release_orphans
from rankwise_operator.plan import names
from rankwise_operator.plan.objects import NewPod
from tests.support.jobs import stored
from tests.support.pods import JOB, RUNNING, exited, in_gang, pod, summary, unplaced

FAILED = {"phase": "Failed", "completionTime": times.show(100)}
SUCCEEDED = FAILED | {"phase": "Succeeded"}


def ended(new=NewPod(0)):  # noqa: B008
    return pod(exited(), new, phase="Failed")


def given_up(node):
    lost = pod(RUNNING, NewPod(node))
    lost.manifest["metadata"]["annotations"][names.GIVEN_UP_ANNOTATION] = "was silent"
    return lost


# The job's status, its pods, the time, and the actions in their order.
CASES = {
    "a running job": ({"phase": "Running"}, [pod(RUNNING)], 0, []),
    "a node's third pod": (
        {"phase": "Running"},
        [ended(), pod(exited(), NewPod(0, 1)), pod(RUNNING, NewPod(0, 2))],
        0,
        [("EndPod", 0), ("DeletePod", 0)],
    ),
    "a release": (
        {"placement": {"releasing": True}},
        [unplaced(), pod(RUNNING, NewPod(1)), given_up(2)],
        0,
        [("EndPod", 1), ("DeletePod", 0), ("DeletePod", 2)],
    ),
    "agents that are about to exit": (SUCCEEDED, [pod(RUNNING)], 109, []),
    "agents that did not exit": (SUCCEEDED, [pod(RUNNING)], 110, [("EndPod", 0)]),
    "a PodGroup in use": (FAILED, [in_gang("Volcano", pod(RUNNING))], 100, [("EndPod", 0)]),
    "an unused PodGroup": (FAILED, [in_gang("Volcano", ended())], 100, [("DeleteGroup",)]),
    "a Workload with logs": (FAILED, [in_gang("Kueue", ended())], 100, [("PatchPod",)]),
    "a Workload without logs": (
        FAILED,
        [in_gang("Kueue", unplaced())],
        100,
        [("DeletePod", 0), ("PatchPod",), ("DeleteGroup",)],
    ),
    "Kueue and a dead machine": (
        FAILED,
        [in_gang("Kueue", pod(RUNNING, deleted=30))],
        100,
        [("ForceDeletePod", 0), ("PatchPod",)],
    ),
    "the end of the time to live": (
        FAILED,
        [in_gang("Volcano", ended())],
        600,
        [("DeleteGroup",), ("DeleteJob",)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_actions_and_their_order(case):
    written, pods, now, expected = CASES[case]
    actions, _ = cleanup_actions(stored(status=written, ttlSecondsAfterFinished=500), pods, now)
    assert summary(actions) == expected


@pytest.mark.parametrize(("stop_grace", "expected"), [(7, 7), (0, 1)])
def test_only_a_lost_pod_gets_a_short_grace_period_and_never_none(stop_grace, expected):
    job = stored(status=FAILED, failurePolicy={"stopGraceSeconds": stop_grace})
    actions, _ = cleanup_actions(job, [unplaced(), given_up(1)], 100)
    assert [action.grace_seconds for action in actions] == [None, expected]


def test_only_a_group_that_holds_a_deleted_jobs_pods_is_deleted_and_only_once():
    held = [in_gang("Kueue", pod(new=NewPod(node))) for node in range(2)]
    assert [action.name for action in release_orphans(held)] == [names.base_name(JOB)]
    assert release_orphans([pod(), in_gang("Volcano", pod())]) == []


@pytest.mark.parametrize(
    ("written", "is_deleted"),
    [
        ({"waitingReason": "PodCountExceeded", "message": "any words"}, True),
        ({"waitingReason": "PodNotRunning", "message": "count/pods"}, False),
        ({"message": "Kubernetes refused: exceeded quota: q, requested: count/pods=1"}, True),
    ],
)
def test_old_pods_make_way_when_a_quota_counts_them(written, is_deleted):
    job, old = stored(status={"placement": {"number": 1}, **written}), ended()
    assert cleanup(job, [old], 0).delete == ([old] if is_deleted else [])


def test_an_earlier_placements_logs_stay_until_there_are_new_ones():
    job, old = stored(status={"placement": {"number": 1}}), ended()
    new = pod(RUNNING)
    new.manifest["metadata"]["labels"][names.PLACEMENT_LABEL] = "1"
    assert (cleanup(job, [old], 0).delete, cleanup(job, [old, new], 0).delete) == ([], [old])


def test_a_finished_job_ends_started_pods_deletes_the_others_and_waits_for_its_ttl():
    finished = {"phase": "Failed", "completionTime": times.show(100)}
    started, waiting, over = pod(RUNNING), pod(phase="Pending"), pod(exited(), phase="Failed")
    chores = cleanup(stored(status=finished), [started, waiting, over], 100)
    assert (chores.end, chores.delete, chores.again_at) == ([started], [waiting], math.inf)
    job = stored(status=finished, ttlSecondsAfterFinished=50)
    assert [cleanup(job, [], now).delete_job for now in (149, 150)] == [False, True]


def test_a_finished_job_does_not_leave_kueue_waiting_for_a_dead_machine():
    job = stored(status={"phase": "Failed", "completionTime": "1970-01-01T00:00:00Z"})
    stuck = in_gang("Kueue", pod({"running": {}}, deleted=30))
    assert (cleanup(job, [stuck], 39).force_delete, cleanup(job, [stuck], 39).again_at) == ([], 40)
    assert cleanup(job, [stuck], 40).force_delete == [stuck]
