"""`slowMachineSeconds`, in the real coordinator with well-behaved agents and virtual time."""

from rankwise.agent.state import _reason_to_move
from rankwise.protocol.history import History
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.timings import TimeSplit
from tests.worker.coordinator.test_sizing import Job


def train(job, seconds, is_slow):
    """`is_slow` is given a node and its pod. It ends early if the attempt does."""
    attempt = job.history.attempt
    for second in range(seconds):
        for node, pod in enumerate(job.pods):
            work = 0.2 if is_slow(node, pod) else 0.1
            split = TimeSplit(node, work, 0, 0.2 - work, 0, work, work, timed_steps=second)
            sample = ProgressSample(attempt, step=second, stepping=second, splits=(split,))
            job.coordinator.observe(pod, sample, job.now)
        if job.passes(1).history.attempt != attempt or not job.pods:
            break
    return job


def slow_ranks(job):
    progress = job.coordinator.report().progress
    return [(one.rank, one.node_name) for one in progress.slow_ranks]


def pod_1(node, pod):
    return pod == 1


def test_a_machine_that_stays_slow_is_swapped_for_a_spare_and_nothing_is_spent():
    job = train(Job(3, spares=1, slow_machine_seconds=60).passes(1), 55, pod_1)
    assert (job.pods, slow_ranks(job)) == ([0, 1, 2], [(1, "machine-1")])
    train(job, 10, pod_1)
    assert (job.pods, slow_ranks(job)) == ([0, 3, 2], [])
    assert (job.history.restarts, job.history.disruptions, job.history.failures) == (0, 0, ())
    order = job.coordinator.order()
    assert order.asked_to_leave == "1-0"
    assert "was slower than its peers" in _reason_to_move(order).message


def test_the_stop_is_planned_and_the_last_snapshot_must_outlive_the_slow_pod():
    job = Job(3, spares=1, slow_machine_seconds=10).passes(1)
    job.settle = lambda: None  # the ranks take their time to stop
    order = train(job, 20, pod_1).coordinator.order()
    assert (order.is_planned, order.asked_to_leave) == (True, None)
    assert job.coordinator.attempt.planned_stop(False, job.now).leaving == {1}


def test_a_pod_stays_if_the_spare_is_lost_during_the_stop():
    job = Job(3, spares=1, slow_machine_seconds=10).passes(1)
    job.settle = lambda: None
    train(job, 20, pod_1).delete(3)
    del job.settle
    assert (job.passes(1).pods, job.history.attempt) == ([0, 1, 2], 1)


def test_a_job_that_has_taken_its_last_step_is_left_to_finish():
    job = train(Job(3, spares=1, slow_machine_seconds=15).passes(1), 10, pod_1)
    assert slow_ranks(job)
    assert job.passes(15).history.attempt == 0


def test_slowness_that_follows_the_rank_causes_only_one_swap():
    job = Job(3, spares=2, slow_machine_seconds=10).passes(1)
    for _ in range(3):
        train(job, 60, lambda node, pod: node == 1)
    assert (job.history.attempt, slow_ranks(job)) == (1, [(1, "machine-3")])
    # Another coordinator learns of it too.
    assert History(attempt=5).merge(job.history.brief()).swapped_nodes == (1,)


def test_nothing_is_stopped_without_the_policy_or_without_a_spare_elsewhere():
    beside = Job(3, spares=1, present=[0, 1, 2], slow_machine_seconds=10)
    beside.contact = lambda pod, incarnation: Job.contact(1, incarnation)
    beside.add(3)
    for job in Job(3, spares=1), Job(3, slow_machine_seconds=10), beside:
        train(job.passes(1), 60, pod_1)
        assert (job.history.attempt, slow_ranks(job)) == (0, [(1, "machine-1")])


def test_the_coordinators_own_machine_is_left_too():
    job = train(Job(3, spares=1, slow_machine_seconds=10).passes(1), 20, lambda node, pod: pod == 0)
    assert job.coordinator.successor
    assert job.coordinator.succession.history.swapped_nodes == (0,)
