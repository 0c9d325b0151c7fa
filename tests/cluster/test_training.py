"""Real models, real collectives, real pods."""

import pytest

from tests.support import jobs
from tests.support.cluster import enforce_restricted
from tests.support.local import losses


def test_the_quick_start_trains_on_an_image_that_has_never_heard_of_rankwise(ns):
    job = ns.apply(jobs.example("quickstart.yaml"))
    ns.kubectl("wait", "--for=condition=Succeeded", "tj/quickstart", "--timeout=240s")

    logs = job.logs()
    assert all(f"[rank {rank}] rank {rank} of 4 on cpu\n" in logs for rank in range(4))
    assert losses(logs)[-1] < losses(logs)[0] / 5
    assert {"worldSize": 4, "attempt": 0, "restarts": 0}.items() <= job.status.items()
    job.until(lambda: job.reasons()[-2:] == ["Started", "Succeeded"])
    row = ns.kubectl("get", "tj").stdout.splitlines()[1].split()
    assert row[:5] == ["quickstart", "Succeeded", "2", "4", "0"]
    job.until(lambda: {pod["status"]["phase"] for pod in job.pods()} == {"Succeeded"})


def test_the_stock_image_really_lacks_rankwise(ns):
    command = ["python", "-I", "-c", "import rankwise"]
    job = ns.apply(jobs.manifest(command=command, failurePolicy={"maxRestarts": 0}))
    job.reaches("Failed", "No module named 'rankwise'")


def test_a_job_trains_on_an_image_built_from_the_worker_base(ns, cluster):
    job = ns.apply(jobs.example("image/job.yaml"), f"{cluster.registry}/example:{cluster.tag}")
    job.reaches("Succeeded")
    logs = job.logs()
    assert losses(logs)[-1] < losses(logs)[0] / 100
    assert logs.count("step 0 loss") == 1


def test_the_worker_base_runs_without_the_operator(ns, cluster):
    image = f"--image={cluster.registry}/example:{cluster.tag}"
    flags = ["--restart=Never", "--env=NPROC_PER_NODE=2"]
    ns.kubectl("run", "alone", image, *flags)
    ns.kubectl("wait", "pod/alone", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=200s")
    assert losses(ns.kubectl("logs", "alone").stdout)[-1] == pytest.approx(0, abs=0.01)


def test_a_non_root_job_runs_in_a_restricted_namespace(ns, cluster):
    enforce_restricted(cluster, ns.name)
    source = """
        import torch, torch.distributed as dist
        open("written", "w").close()
        total = torch.tensor(RANK + 1)
        dist.all_reduce(total)
        print("uid", os.getuid(), "sum", total.item())
        dist.destroy_process_group()
    """
    locked = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    user = {"runAsNonRoot": True, "runAsUser": 1234, "seccompProfile": {"type": "RuntimeDefault"}}
    pod = {"securityContext": user, "containers": [{"name": "trainer", "securityContext": locked}]}
    job = ns.apply(jobs.script(source, nodes=2, autoInit="Torch", template={"spec": pod}))
    job.reaches("Succeeded")
    assert job.logs().count("uid 1234 sum 3") == 2


def test_a_crash_restarts_in_place_and_is_counted_once(ns):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(5):
            if (ATTEMPT, RANK, step) == (0, 3, 2):
                raise ValueError("bad batch")
            dist.all_reduce(torch.ones(1))
        print("finished attempt", ATTEMPT)
        dist.destroy_process_group()
    """
    job = ns.apply(jobs.script(source, nodes=2, procsPerNode=2))
    [failure] = job.reaches("Succeeded", attempt=1, restarts=1)["failures"]

    assert {
        "attempt": 0,
        "cause": "Exception",
        "rank": 3,
        "nodeIndex": 1,
    }.items() <= failure.items()
    assert "ValueError: bad batch" in failure["message"]
    assert failure["nodeName"] == job.pods(node=1)[0]["spec"]["nodeName"]
    assert job.logs().count("finished attempt 1") == 4
    assert [name[-4:] for name in job.pod_names()] == ["-0-0", "-1-0"]
    job.until(lambda: "Succeeded" in job.reasons())
    assert job.reasons().count("Exception") == 1


@pytest.mark.usefixtures("all_gpus")
def test_gpus_and_shared_memory_reach_the_pods(ns, test_bed):
    source = """
        import shutil
        assert shutil.disk_usage("/dev/shm").total > 2**30
        assert not os.path.exists("/var/run/secrets/kubernetes.io")
        print("world", os.environ["WORLD_SIZE"], "master", os.environ["MASTER_ADDR"])
    """
    job = ns.apply(jobs.script(source, nodes=2, gpusPerNode=4))
    job.reaches("Succeeded", worldSize=8)
    first, second = job.pods()
    assert first["spec"]["nodeName"] != second["spec"]["nodeName"]
    assert job.logs().count(f"world 8 master {first['status']['podIP']}\n") == 8


def test_standbys_need_twice_their_size_to_be_free_and_give_way(ns):
    source = """
        import heavy, rankwise
        ballast = b""
        for step in range(10**6) if ATTEMPT == 0 else ():
            rankwise.report(step=step)
            time.sleep(0.05)
            if os.path.exists("grow") and not ballast:
                ballast = b"x" * 150 * 2**20
            if os.path.exists("crash"):
                os._exit(1)
    """
    library = "/rankwise/site-packages"
    prepare = f"mkdir {library}; echo 'table = b\"x\" * 100 * 2**20' >{library}/heavy.py"
    env, limit = [{"name": "PYTHONPATH", "value": library}], {"limits": {"memory": "450Mi"}}
    job = ns.apply(jobs.script(source, prepare=prepare, env=env, resources=limit))
    job.says("is ready for a warm restart")
    for file, answer in (("grow", "has no standbys"), ("crash", "starts cold: standbys take")):
        job.touch(file)
        job.says(answer)
    [failure] = job.reaches("Succeeded", restarts=1)["failures"]
    assert (failure["cause"], failure["warm"]) == ("ExitCode", False)
