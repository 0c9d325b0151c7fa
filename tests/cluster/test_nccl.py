"""NCCL jobs in real pods. PyTorch's CUDA build and the GPU stand-in are mounted into them."""

import os
import signal

import pytest

from tests.support import ddp, disruptions, jobs, pod_specs
from tests.support.gpus import SOURCE
from tests.support.warm import READY

# In the device plugin's place, this gives each node GPUs of its own.
PREPARE = """
first=$((NODE_RANK * NPROC_PER_NODE))
export CUDA_VISIBLE_DEVICES=$(seq -s, $first $((first + NPROC_PER_NODE - 1)))
export PATH=/gpusim-bin:$PATH PYTHONPATH=/packages GPUSIM_STATE=/state
export LD_PRELOAD=/gpusim/libgpusim.so LD_LIBRARY_PATH=/gpusim
"""


@pytest.fixture
def start(ns, test_bed, stand_in, all_gpus):
    def apply(source, **spec):
        [packages] = stand_in.venv.glob("lib/python3*/site-packages")
        folders = {"packages": packages, "gpusim": stand_in.build, "gpusim-bin": SOURCE / "bin"}
        pod = pod_specs.host_folders(state=stand_in.state, **folders)
        pod["affinity"] = pod_specs.spread_over_machines({"rankwise.dev/job": "job"})
        env = [
            {"name": "GPUSIM_MACHINE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
        ]
        return ns.apply(
            jobs.script(source, nodes=2, prepare=PREPARE, env=env, template={"spec": pod}, **spec)
        )

    return apply


@pytest.mark.timeout(720)  # standbys give way to whatever else wants the CPU
def test_a_killed_rank_is_named_and_the_job_restarts_warm(start, stand_in):
    job = start(ddp.SCRIPT, gpusPerNode=2)
    job.until(lambda: job.logs().count(READY) == 2, 480)
    stand_in.assert_contexts([(rank, rank) for rank in range(4)])
    pod, (pid, _) = job.pod(1), ddp.first_steps(job.logs(), attempt=0)[3]
    os.kill(disruptions.processes(pod)[pid], signal.SIGKILL)

    [failure] = job.reaches("Succeeded", attempt=1, restarts=1)["failures"]
    found = [failure[key] for key in ("cause", "rank", "nodeName", "warm")]
    assert found == ["Signal", 3, pod["spec"]["nodeName"], True]
    assert sorted(ddp.first_steps(job.logs(), attempt=1)) == [0, 1, 2, 3]
    stand_in.assert_contexts([(rank, rank) for rank in range(4)] * 2)


def test_a_lost_gpu_spends_no_restart_and_its_machine_is_avoided(start, stand_in):
    source = f"""
        {jobs.IMPORT_TORCH}
        dist.init_process_group("nccl")
        for step in range(3 if ATTEMPT else 100_000):
            dist.all_reduce(total := torch.ones(1, device="cuda"))
            print("total", total.item()), time.sleep(0.2)
        dist.destroy_process_group()
    """
    job = start(source, gpusPerNode=1)
    job.says("total 2.0")
    machine = job.pod(1)["spec"]["nodeName"]
    stand_in.break_gpu(1, "lost", machine)

    [failure] = job.reaches("Succeeded", attempt=1, restarts=0, disruptions=1)["failures"]
    assert [failure[key] for key in ("cause", "rank", "nodeName")] == ["GpuFault", 1, machine]
    assert job.pod(1)["spec"]["nodeName"] != machine
