"""Whichever way a node is lost, only its pod is replaced, and the others wait warm."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from tests.support import disruptions, jobs, pod_specs
from tests.support.warm import READY

STEPS_IN_FIRST_ATTEMPT = """
    import itertools, rankwise
    print("pid", os.getpid())
    for step in itertools.count() if ATTEMPT == 0 else ():
        rankwise.report(step=step)
        time.sleep(0.05)
"""
each_node = pytest.mark.parametrize("node", [0, 1])


def start(ns, source=STEPS_IN_FIRST_ATTEMPT, pod=None, **spec):
    pod = {"affinity": pod_specs.spread_over_machines({"rankwise.dev/job": "job"}), **(pod or {})}
    return ns.apply(jobs.script(source, nodes=2, template={"spec": pod}, **spec))


@contextlib.contextmanager
def losing(job, node, cause):
    """Gives the pod that is to be lost, and then checks how the job got over it."""
    job.says(READY, times=2)
    lost, survivor = job.pod(node), job.pod_names(1 - node)
    assert lost["spec"]["nodeName"] != job.pod(1 - node)["spec"]["nodeName"]
    yield lost
    status = job.reaches("Succeeded", attempt=1, restarts=int(cause == "HostOutOfMemory"))
    [failure] = status["failures"]
    assert (failure["cause"], failure["nodeIndex"], failure["warm"]) == (cause, node, False)
    assert job.pod(node)["metadata"]["name"] == lost["metadata"]["name"][:-1] + "1"
    assert job.pod_names(1 - node) == survivor
    assert "starts cold" not in job.logs(1 - node)


@each_node
@pytest.mark.parametrize(
    ("disrupt", "cause"),
    [
        (disruptions.delete, "Disrupted"),
        (disruptions.evict, "Disrupted"),
        (disruptions.kill_agent, "NodeLost"),
    ],
)
def test_a_lost_pod(ns, test_bed, node, disrupt, cause):
    with losing(start(ns), node, cause) as pod:
        disrupt(ns, pod)


@each_node
@pytest.mark.usefixtures("whole_cluster")
def test_a_drained_machine(ns, test_bed, node):
    job = start(ns)
    with contextlib.ExitStack() as later, losing(job, node, "Disrupted") as pod:
        machine = pod["spec"]["nodeName"]
        later.enter_context(disruptions.cordoned(test_bed, machine))
        only_ours = job.selector.replace("--", "--pod-")
        test_bed.kubectl("drain", machine, only_ours, "--delete-emptydir-data")


@each_node
def test_a_container_killed_for_memory(ns, test_bed, node):
    job = start(ns, resources={"limits": {"memory": "300Mi"}})
    with losing(job, node, "HostOutOfMemory") as pod:
        # cgroup v2 kills the whole container, and v1 does if it picks the agent.
        fill = "echo 1000 >/proc/1/oom_score_adj; exec cat /dev/zero >/dev/shm/file"
        ns.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", fill, check=False)


@each_node
@pytest.mark.usefixtures("whole_cluster")
def test_a_machine_that_is_cut_off(ns, test_bed, node):
    job = start(ns)
    with contextlib.ExitStack() as later, losing(job, node, "NodeLost") as pod:
        machine = pod["spec"]["nodeName"]
        disruptions.move_operator_off(test_bed, machine)
        later.enter_context(disruptions.unplugged(test_bed, machine))
    assert job.pod(node)["spec"]["nodeName"] != machine


def test_a_rank_that_outlives_sigkill(ns, test_bed):
    freezer = Path("/sys/fs/cgroup/freezer/tb-node1/stuck")
    if not freezer.parent.exists():
        pytest.skip("needs cgroup v1, whose frozen processes cannot be killed")
    job = start(ns, failurePolicy={"stopGraceSeconds": 1})
    job.says(READY, times=2)
    survivor = job.pod_names(0)
    ranks = [
        disruptions.processes(job.pod(node))[int(job.logs(node).split("] pid ")[1].split()[0])]
        for node in (0, 1)
    ]
    freezer.mkdir(exist_ok=True)
    (freezer / "cgroup.procs").write_text(str(ranks[1]))
    (freezer / "freezer.state").write_text("FROZEN")
    try:
        os.kill(ranks[0], signal.SIGKILL)
        [failure] = job.reaches("Succeeded", attempt=1)["failures"]
    finally:
        (freezer / "freezer.state").write_text("THAWED")
    assert (failure["nodeIndex"], "outlived SIGKILL" in failure["message"]) == (1, True)
    assert (job.pod_names(0), job.pod(1)["metadata"]["name"][-1]) == (survivor, "1")


def test_a_gpu_fault_moves_its_node_to_another_machine(ns, test_bed):
    source = """
        if (ATTEMPT, RANK) == (0, 1):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        time.sleep(600 if ATTEMPT == 0 else 0)
    """
    job = start(ns, source)
    [failure] = job.reaches("Succeeded", attempt=1, restarts=0)["failures"]
    assert (failure["cause"], len(job.pod_names(0))) == ("GpuFault", 1)
    assert job.pod(1)["spec"]["nodeName"] != failure["nodeName"]


def test_every_rank_gets_the_whole_grace_period_to_save_together(ns, tmp_path, test_bed):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")

        def save(*_):
            dist.barrier()
            time.sleep(40)
            dist.barrier()
            open(f"/saved/{RANK}", "w").close()
            os._exit(0)

        signal.signal(signal.SIGTERM, save)
        print("attempt", ATTEMPT, sorted(os.listdir("/saved")))
        time.sleep(600 if ATTEMPT == 0 else 0)
        dist.barrier()
        os._exit(0)
    """
    job = start(
        ns, source, {"terminationGracePeriodSeconds": 90} | pod_specs.host_folders(saved=tmp_path)
    )
    job.says("] attempt 0 []", times=2)
    disruptions.delete(ns, job.pod(0))
    job.reaches("Succeeded", attempt=1, restarts=0)
    assert job.logs().count("] attempt 1 ['0', '1']") == 2
