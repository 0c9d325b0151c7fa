"""Spares take a lost node's place, jobs change their size, and the coordinator moves."""

import contextlib

import pytest

from tests.support import disruptions, jobs, pod_specs
from tests.support.elastic_cluster import GATE, MAIN, OTHER, ElasticTraining, place

SHORT_BATCHES = {"name": "RANKWISE_TEST_BATCH_SECONDS", "value": "15"}


@pytest.fixture(params=["operator up", "operator down"])
def outage(request, operator_down):
    """A block in which the operator is down, or in the other variant of the test, up."""
    return operator_down if request.param == "operator down" else contextlib.nullcontext


@pytest.mark.timeout(900)
def test_spares_take_over_from_deleted_pods_with_and_without_the_operator(
    ns, test_bed, tmp_path, operator_down, user
):
    training = ElasticTraining(ns, tmp_path, [MAIN, OTHER], nodes=2, spareNodes=1)
    job = training.job
    job.reaches("Running", "scheduling gate", nodes=2, spareNodes=0)  # it has not waited
    training.place(2)
    training.await_warm_spares()
    job.reaches("Running", spareNodes=1)

    with operator_down():
        disruptions.delete(ns, job.pod(0))
        assert training.recover(nodes=2) == 0
    status = job.reaches("Running", attempt=1, movedNodes={"2": 0}, disruptions=1)
    assert status["coordinatorPod"] != job.pod(0)["metadata"]["name"]
    assert "pod 2 is node 0 of 2 in attempt 1" in job.logs(2)

    training.place(0)  # the new spare, whose own loss disturbs nothing
    job.reaches("Running", spareNodes=1)
    disruptions.kill_agent(ns, job.pod(0))
    training.place(0)
    job.reaches("Running", attempt=1, spareNodes=1)
    assert "Spares" in user("status", "job").stdout

    disruptions.delete(ns, job.pod(1))
    assert training.recover(nodes=2) == 0
    failures = training.finish(nodes=2)["failures"]
    found = [(one["nodeIndex"], one["resumedFrom"], one["lostSteps"]) for one in failures]
    assert found == [(0, "Peer", 0), (1, "Peer", 0)]
    assert "Swapped" in job.reasons()


@pytest.mark.timeout(900)
def test_a_job_shrinks_and_grows_by_itself_and_when_it_is_scaled(ns, test_bed, tmp_path, user):
    machines = [MAIN, OTHER, MAIN]
    training = ElasticTraining(ns, tmp_path, machines, nodes=3, minNodes=2, env=[SHORT_BATCHES])
    job = training.job
    disruptions.delete(ns, job.pod(0))
    assert training.recover(nodes=2) == 0
    job.reaches("Running", "on 2 of 3 nodes", nodes=2, worldSize=2)
    training.place(0)
    assert training.recover(nodes=3) == 0

    ns.kubectl("scale", "tj/job", "--replicas=2")
    assert training.recover(nodes=2) == 0
    job.until(lambda: job.pod(2)["status"]["phase"] == "Succeeded")
    user("scale", "job", "3")
    training.place(2)
    assert training.recover(nodes=3) == 0
    status = training.finish(nodes=3)
    assert (status["restarts"], status["disruptions"], len(status["failures"])) == (0, 1, 1)
    assert "Resized" in job.reasons()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("node", [0, pytest.param(1, marks=pytest.mark.extended)])
def test_a_spare_takes_over_from_a_dead_machine_without_the_operator(
    ns, test_bed, tmp_path, operator_down, node
):
    machines = [OTHER if index == node else MAIN for index in range(3)]
    training = ElasticTraining(ns, tmp_path, machines, nodes=2, spareNodes=1, leaseSeconds=10)
    training.job.reaches("Running", spareNodes=1)
    with operator_down():
        with disruptions.unplugged(test_bed, OTHER):
            assert training.recover(nodes=2) < 15
        training.job.says(f"pod {node} is a spare in attempt 1")  # its machine is back
    status = training.job.reaches("Running", attempt=1, movedNodes={"2": node}, spareNodes=1)
    [failure] = training.finish(nodes=2)["failures"]
    assert (failure["cause"], failure["nodeIndex"], failure["nodeName"]) == (
        "NodeLost",
        node,
        OTHER,
    )
    assert (failure["resumedFrom"], status["disruptions"]) == ("Peer", 1)
    assert len(training.job.pods()) == 3


@pytest.mark.extended
@pytest.mark.timeout(1500)
def test_a_machine_that_flaps_does_not_keep_a_job_from_training(ns, test_bed, tmp_path, outage):
    disruptions.move_operator_off(test_bed, OTHER)
    spec = {"nodes": 3, "minNodes": 2, "leaseSeconds": 10, "env": [SHORT_BATCHES]}
    training = ElasticTraining(ns, tmp_path, [OTHER, MAIN, MAIN], **spec)
    job = training.job
    with outage():
        for _ in range(2):  # after a third loss its pod would leave that machine
            with disruptions.unplugged(test_bed, OTHER):
                assert training.recover(nodes=2) < 15
            if job.pod(0)["spec"].get("schedulingGates"):  # it has been replaced
                training.place(0, OTHER)
            assert training.recover(nodes=3) == 0
    status = training.finish(nodes=3)
    assert (status["restarts"], status["disruptions"]) == (0, 2)


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_two_nodes_are_lost_at_once_with_one_spare(ns, test_bed, tmp_path, outage):
    checkpoint = {"path": "/control/checkpoints"}  # for the case that one has the other's copy
    spec = {"nodes": 3, "minNodes": 2, "spareNodes": 1, "checkpoint": checkpoint}
    training = ElasticTraining(ns, tmp_path, [MAIN, OTHER, OTHER], env=[SHORT_BATCHES], **spec)
    job = training.job
    training.place(3)
    training.await_warm_spares()
    with outage():
        names = [job.pod(index)["metadata"]["name"] for index in (0, 1)]
        ns.kubectl("delete", "pods", *names, "--wait=false")
        assert training.recover(nodes=2) == 0
    training.place(1)
    assert training.recover(nodes=3) == 0
    assert training.finish(nodes=3)["disruptions"] == 1


FAILS_ON_ONE_MACHINE = """
    if open("/proc/1/environ").read().count("RANKWISE_MACHINE=node2"):
        raise RuntimeError({error!r})
    time.sleep(600 if ATTEMPT < {attempts} else 0)
"""


@pytest.mark.parametrize(
    ("error", "attempts", "restarts"),
    [("CUDA error: uncorrectable ECC error encountered", 1, 0), ("a loose cable", 2, 2)],
)
def test_a_faulty_machine_is_swapped_out_before_the_restarts_are_used_up(
    ns, test_bed, tmp_path, error, attempts, restarts
):
    waits = "while not os.path.exists('/control/go'): time.sleep(0.05)"
    source = f"\n    {waits}" + FAILS_ON_ONE_MACHINE.format(error=error, attempts=attempts)
    pod = pod_specs.host_folders(control=tmp_path) | {"schedulingGates": [GATE]}
    spec = {"nodes": 2, "spareNodes": 1, "env": [pod_specs.SHORT_BACKOFF]}
    job = ns.apply(jobs.script(source, template={"spec": pod}, **spec))
    for index, machine in enumerate([OTHER, MAIN]):
        place(job, index, machine)
    job.reaches("Running")
    place(job, 2, MAIN)
    job.reaches("Running", spareNodes=1)
    (tmp_path / "go").touch()
    status = job.reaches("Succeeded", attempt=attempts, restarts=restarts, movedNodes={"2": 0})
    assert {failure["nodeName"] for failure in status["failures"]} == {OTHER}


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.parametrize("node", [0, 1])
def test_a_machine_that_stays_slow_is_swapped_out_and_no_step_is_lost(ns, test_bed, tmp_path, node):
    machines = [OTHER if index == node else MAIN for index in range(3)]
    policy = {"slowMachineSeconds": 10}
    training = ElasticTraining(ns, tmp_path, machines, nodes=2, spareNodes=1, failurePolicy=policy)
    job = training.job
    job.reaches("Running", spareNodes=1)
    (tmp_path / f"slow-{OTHER}").touch()
    assert training.recover(nodes=2) == 0
    job.reaches("Running", attempt=1, movedNodes={"2": node})
    job.until(lambda: job.pod(node)["spec"].get("schedulingGates"))
    assert f"rank {node} on {OTHER} is" in dict(job.events())["SlowRank"]

    training.place(node)
    job.reaches("Running", spareNodes=1)
    status = training.finish(nodes=2)
    assert (status["restarts"], status.get("failures", [])) == (0, [])
    assert "slowRanks" not in status["progress"]
