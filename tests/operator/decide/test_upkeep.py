import math
from dataclasses import replace

import pytest

from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, Report
from rankwise_operator.api.status import WaitingReason
from rankwise_operator.decide import status, times
from rankwise_operator.decide.actions import CreatePods, Creation, Refusal
from rankwise_operator.decide.steps import next_step
from rankwise_operator.decide.upkeep import BLOCKED_SECONDS, plan_upkeep
from rankwise_operator.plan import names
from rankwise_operator.plan.affinity import Avoidance
from rankwise_operator.plan.objects import NewPod, worker_policy
from tests.support.jobs import stored
from tests.support.pods import JOB, RUNNING, exited, in_gang, pod, summary, unplaced

NEW = Report(Phase.PENDING, "starting", History())
RESTARTING = Report(Phase.RESTARTING, "restarting", History(attempt=0))
MALFORMED = Creation(True, refusal=Refusal("malformed", is_permanent=True))


def upkeep(job, pods=(), report=NEW, now=0):
    return plan_upkeep(job, pods, report, now, math.inf)


def noted(job, pods, now):
    """The job after a pass that has created nothing."""
    written = upkeep(job, pods, RESTARTING, now).conclude().status
    return job.model_copy(update={"status": written})


def ready(new=NewPod(0)):  # noqa: B008
    trainer = {"name": "trainer", "state": RUNNING, "ready": True}
    return pod(new=new, containerStatuses=[trainer])


@pytest.mark.parametrize(
    ("pods", "now", "expected", "next_at"),
    [
        ([], 0, [("CreatePods", 0, 1)], math.inf),
        ([ready()], 0, [("CreatePods", 1)], math.inf),
        ([ready(), ready(NewPod(1))], 0, [], math.inf),
        ([ready(), pod(exited(), NewPod(1))], 0, [("CreatePods", 1)], math.inf),
        ([ready(), pod(RUNNING, NewPod(1), deleted=30)], 39, [], 40),
        (
            [ready(), in_gang("Kueue", pod(RUNNING, NewPod(1), deleted=30))],
            40,
            [("ForceDeletePod", 1), ("CreatePods", 1)],
            math.inf,
        ),
    ],
)
def test_each_pod_is_created_when_due_and_after_any_that_blocks_it(pods, now, expected, next_at):
    planned = upkeep(noted(stored(nodes=2), pods, now), pods, RESTARTING, now)
    assert (summary(planned.actions), planned.next_pod_at) == (expected, next_at)


def test_the_verdict_on_a_pod_that_kueue_needs_removed_outlasts_a_refused_replacement():
    lost = in_gang("Kueue", pod(RUNNING))
    lost.manifest["metadata"]["annotations"][names.GIVEN_UP_ANNOTATION] = "was silent"
    assert upkeep(JOB, [lost], RESTARTING).actions == ()  # until its verdict is on record
    job = noted(JOB, [lost], 0)
    assert summary(upkeep(job, [lost], RESTARTING).actions)[0] == ("ForceDeletePod", 0)
    refused = Creation(True, refusal=Refusal("no quota"))
    written = upkeep(job, [], RESTARTING).after(refused).conclude().status
    assert written.placed.planned_pods == job.status.placed.planned_pods

    planned = upkeep(job, [], RESTARTING)
    [new] = planned.actions[0].pods
    assert (new.handover.predecessor.verdict.cause, new.avoidance.avoided) == (
        "NodeLost",
        ("gpu-17",),
    )
    assert new.handover.history == RESTARTING.history
    assert planned.after(Creation(True, (unplaced(new),))).conclude().status.placement is None


@pytest.mark.parametrize(("report", "phase"), [(NEW, "Failed"), (RESTARTING, "Restarting")])
def test_a_malformed_pod_fails_only_a_job_that_has_never_run(report, phase):
    assert upkeep(JOB, report=report).after(MALFORMED).conclude().status.phase == phase


def test_a_refusal_is_announced_once_and_tried_again():
    refused = Creation(refusal=Refusal("no quota", WaitingReason.POD_COUNT_EXCEEDED))
    step = upkeep(JOB).after(refused).conclude()
    assert (step.status.waiting_reason, step.status.incarnations) == ("PodCountExceeded", None)
    assert (step.events, step.again_at) == (
        (status.Event("Blocked", "no quota", True),),
        BLOCKED_SECONDS,
    )
    job = stored(status=step.status.manifest())
    assert upkeep(job).after(refused).conclude().events == ()
    assert upkeep(job).after(Creation(True, (unplaced(),))).conclude().status.waiting_reason is None


def test_an_edited_failure_policy_goes_to_node_0_alone():
    pods = [pod(RUNNING, NewPod(index), job=stored(nodes=2)) for index in (0, 1)]
    assert upkeep(stored(nodes=2), pods).policy_updates() == []
    [update] = upkeep(stored(nodes=2, failurePolicy={"maxRestarts": 77}), pods).policy_updates()
    assert update.name == pods[0].name
    assert "77" in update.patch["metadata"]["annotations"][names.POLICY_ANNOTATION]


def test_events_are_read_only_if_nothing_else_explains_the_wait():
    silent = pod(phase="Pending")
    assert upkeep(JOB, [silent]).unexplained_pod() == silent
    assert upkeep(JOB, [silent], replace(NEW, phase=Phase.RUNNING)).unexplained_pod() is None
    assert upkeep(JOB, [silent]).after(MALFORMED).unexplained_pod() is None


def test_a_requeued_job_keeps_its_waiting_reason():
    job = stored(nodes=2, status={"placement": {"incompleteSince": times.show(0)}})
    refused = Creation(True, refusal=Refusal("no quota", WaitingReason.POD_COUNT_EXCEEDED))
    written = upkeep(job, [pod(RUNNING)], now=1000).after(refused).conclude().status
    assert written.placed.releasing
    for _ in ("the release ends", "the job waits for its retry"):
        written = next_step(stored(nodes=2, status=written.manifest()), [], None, 1000).status
    assert (written.placed.number, written.waiting_reason) == (1, "PodCountExceeded")


def test_a_replacement_that_kueue_pins_to_a_faulty_machine_has_the_job_placed_anew():
    unschedulable = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    new = NewPod(0, 1, avoidance=Avoidance(("gpu-17",), ("gpu-17",)))
    pinned = in_gang("Kueue", unplaced(new, conditions=[unschedulable]))
    pinned.manifest["spec"]["nodeSelector"] = {"kubernetes.io/hostname": "gpu-17"}
    assert not upkeep(JOB, [pinned]).conclude().status.placed.releasing  # the user's own selector
    pinned.manifest["metadata"]["annotations"]["kueue.x-k8s.io/podset-required-topology"] = "rack"
    written = upkeep(JOB, [pinned]).conclude().status
    assert written.placed.releasing

    job = stored(status=next_step(stored(status=written.manifest()), [], None, 0).status.manifest())
    [first] = upkeep(job).actions[0].pods
    assert first.avoidance.excluded == ("gpu-17",)
    queued = in_gang("Kueue", unplaced(first))
    assert upkeep(job, [queued], now=1).conclude().again_at == 600
    placed = upkeep(job, [queued], now=600).conclude().status.placed
    assert (placed.releasing, placed.excluded_machines) == (True, None)


RESTORE = [CreatePods((), 3, "10.0.0.1")]


@pytest.mark.parametrize(
    ("now", "expected", "next_at"),
    [(1, [], 30), (30, RESTORE, 60), (35, [], 60), (61, RESTORE, 90)],
)
def test_a_pod_that_stays_unready_has_its_service_and_config_map_restored(now, expected, next_at):
    planned = upkeep(stored(nodes=2), [ready(NewPod(0, 3)), pod(new=NewPod(1))], RESTARTING, now)
    assert (list(planned.actions), planned.next_pod_at) == (expected, next_at)


def test_the_service_is_to_select_node_0s_latest_pod_whichever_pod_is_created():
    [creation] = upkeep(stored(nodes=2), [ready(NewPod(0, 1))], RESTARTING).actions
    assert ([new.node for new in creation.pods], creation.coordinator_incarnation) == ([1], 1)


def test_a_lowered_stop_grace_is_remembered_for_pods_that_may_not_have_heard_of_it():
    job = stored(failurePolicy={"stopGraceSeconds": 60})
    status = upkeep(job, [ready()]).conclude().status
    edited = stored(status=status.manifest(), failurePolicy={"stopGraceSeconds": 1})
    policy = worker_policy(edited)
    assert (policy.stop_grace_seconds, policy.fence_grace) == (1, 60)
    assert upkeep(edited, [ready()]).conclude().status.longest_stop_grace_seconds == 60
