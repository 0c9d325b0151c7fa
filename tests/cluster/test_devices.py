"""What ranks are given in real pods. Only nvidia-smi has a stand-in."""

import json

import pytest

from tests.support import jobs, nvidia, specs
from tests.support.cluster import CHART

SUM = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(int(os.environ.get("PART", 1)))
    dist.all_reduce(total)
    env = os.environ
    print("sum", total.item(), "over", env["GLOO_SOCKET_IFNAME"], env["NCCL_SOCKET_IFNAME"])
    print("threads", torch.get_num_threads(), "GPUs", env.get("NVIDIA_VISIBLE_DEVICES"))
    dist.destroy_process_group()
"""


def test_a_hostname_on_loopback_and_a_cpu_limit_are_allowed_for(ns):
    prepare = 'echo "127.0.1.1 $HOSTNAME" >/etc/hosts'
    resources = {"limits": {"cpu": 1}, "requests": {"cpu": "100m"}}
    job = ns.apply(jobs.script(SUM, nodes=2, prepare=prepare, resources=resources))
    job.reaches("Succeeded", attempt=0)
    assert job.logs().count("sum 2 over eth0 =eth0\n") == 2
    assert job.logs().count("threads 1 GPUs void\n") == 2


def test_two_jobs_on_one_machines_network_never_join_each_other(ns, test_bed):
    pod = {"spec": {"hostNetwork": True, "nodeSelector": {"kubernetes.io/hostname": "node1"}}}
    pair = {
        part: ns.apply(
            jobs.script(
                SUM, f"job-{part}", nodes=2, template=pod, env=[{"name": "PART", "value": part}]
            )
        )
        for part in ("1", "10")
    }
    for part, job in pair.items():
        ended = job.until(lambda job=job: "completionTime" in (status := job.status) and status)
        # About one pair in a thousand draws the same ports.
        if "cannot listen on port" not in ended["message"]:
            assert job.logs().count(f"sum {2 * int(part)} over eth0 =eth0\n") == 2, job.describe()


@pytest.mark.usefixtures("all_gpus")
def test_a_missing_gpu_replaces_the_pod_and_spends_no_restart(ns, test_bed):
    two, one = (
        nvidia.machine([nvidia.H100] * 2),
        nvidia.machine([nvidia.H100], error_text=nvidia.LOST),
    )
    files = {"bin/nvidia-smi": nvidia.program(two, {"1": one}, python="/usr/bin/python3")}
    spec = {
        "files": files,
        "prepare": 'PATH="$PWD/bin:$PATH"',
        "failurePolicy": {"maxDisruptions": 1},
    }
    job = ns.apply(jobs.script("pass", nodes=2, gpusPerNode=2, **spec))
    [failure] = job.reaches("Failed", "2 pods ended before starting a rank", restarts=0)["failures"]
    assert (failure["cause"], failure["nodeIndex"]) == ("GpuFault", 1)
    assert "granted 2 GPUs, but nvidia-smi finds 1" in failure["message"]


def test_entrypoint_working_folder_and_a_per_node_torchrun(ns):
    spec = {
        "entrypoint": ["sh", "-c", 'export PART=5; exec "$@"', "sh"],
        "workingDir": "/tmp",
        "launch": "PerNode",
        "command": ["sh", "-c", 'pwd; python -m torch.distributed.run "$RANKWISE_FILES/train.py"'],
    }
    job = ns.apply(jobs.script(SUM, nodes=2, **spec))
    job.reaches("Succeeded", attempt=0)
    assert (job.logs().count("] /tmp\n"), job.logs().count("sum 10 ")) == (2, 2)


@pytest.fixture
def set_profiles(whole_cluster):
    def upgrade(profiles):
        whole_cluster.install("upgrade", CHART, "--set-json", f"profiles={json.dumps(profiles)}")

    yield upgrade
    whole_cluster.install("upgrade")


def test_a_job_waits_for_its_profile_and_then_gets_it(ns, set_profiles):
    job = ns.apply(jobs.script("print('over', os.environ['FABRIC'])", profile="fast"))
    job.reaches("Pending", "there is no profile 'fast'")
    set_profiles({"fast": specs.trainer(env=[{"name": "FABRIC", "value": "efa"}])})
    job.reaches("Succeeded")
    assert "over efa" in job.logs()
