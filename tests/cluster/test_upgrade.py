"""Jobs that began under the latest release go on after `helm upgrade` to this version.

The release comes from the git history (see release.sh), so a shallow clone skips this test.
"""

import base64
import io
import subprocess
import zipfile

import pytest

from tests.support import disruptions, jobs
from tests.support.cluster import CHART, SYSTEM, Namespace
from tests.support.operators import wait_for_leader
from tests.support.waiting import until

RELEASE_SCRIPT = jobs.ROOT / "tests" / "cluster" / "release.sh"
COMMIT_NOT_FOUND = 3  # that script's exit code

TRAINS = """
    import itertools, rankwise
    print("attempt", ATTEMPT, sys.argv[1:])
    for step in itertools.count():
        rankwise.report(step=step)
        if os.path.exists(f"crash-{ATTEMPT}"):
            raise ValueError("bad batch")
        if os.path.exists("finish"):
            break
        time.sleep(0.2)
"""
CRASH = "at train.py:10: ValueError: bad batch"


@pytest.fixture
def release(test_bed, whole_cluster, tmp_path):
    """Installs the released chart and operator, and gives the folder with their source."""
    source = tmp_path / "release"
    unpacked = subprocess.run([RELEASE_SCRIPT, source], capture_output=True, text=True)
    if unpacked.returncode == COMMIT_NOT_FOUND:
        pytest.skip(unpacked.stderr.strip())
    assert unpacked.returncode == 0, unpacked.stderr
    test_bed.helm("uninstall", "rankwise", "--wait")
    try:
        test_bed.install("install", source / "charts" / "rankwise", tag="released")
        wait_for_operator(test_bed, "released")
        yield source
    finally:
        test_bed.install("upgrade", CHART, "--install")


def worker_source(root):
    """The worker's files in this source tree, by their path."""
    folder = root / "worker"
    files = (folder / "rankwise").rglob("*.py")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def worker_of(job, node):
    """The files of the worker that the node's latest pod runs, by their path."""
    volumes = {volume["name"]: volume for volume in job.pod(node)["spec"]["volumes"]}
    name = volumes["rankwise-config"]["projected"]["sources"][0]["configMap"]["name"]
    [encoded] = job.namespace.read(f"configmaps/{name}")["binaryData"].values()
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(encoded))) as archive:
        return {path: archive.read(path) for path in archive.namelist() if "/" in path}


def pod_uids(job):
    return {pod["metadata"]["uid"] for pod in job.pods()}


@pytest.mark.timeout(600)
def test_running_suspended_and_failed_jobs_go_on_after_an_upgrade(release, test_bed, ns, user):
    running = ns.apply(jobs.script(TRAINS, "running", nodes=2))
    suspended = ns.apply(jobs.script(TRAINS, "suspended", resumeArgs=["--resume"]))
    failed = ns.apply(jobs.script(TRAINS, "failed", failurePolicy={"maxRestarts": 0}))
    for job in (running, suspended, failed):
        job.until(lambda job=job: "progress" in job.status)
        assert worker_of(job, 0) == worker_source(release)
    failed.touch("crash-0")
    suspended.suspend()
    failed_status = failed.reaches("Failed", CRASH)
    failed.frees_its_resources()
    running_pods, failed_pods = pod_uids(running), pod_uids(failed)

    test_bed.install("upgrade")
    wait_for_operator(test_bed, test_bed.tag)

    step = running.status["progress"]["step"]
    running.until(lambda: running.reaches("Running", attempt=0)["progress"]["step"] > step)
    assert (pod_uids(running), running.status["failures"]) == (running_pods, [])
    check_refusal_to_resize(running)
    check_stacks(running, user)
    check_verdict_of_a_crash(running, user)
    assert pod_uids(running) == running_pods
    check_replacement_of_node_0(running, release)
    check_resumption(suspended, user)

    assert (failed.status, pod_uids(failed)) == (failed_status, failed_pods)
    assert "ValueError: bad batch" in user("why", "failed").stdout
    assert "[rank 0] attempt 0" in user("logs", "failed").stdout


def wait_for_operator(cluster, tag):
    """Waits until an operator with this image tag is at work, and no other is left."""

    def images():
        pods = Namespace(cluster, SYSTEM).read("pods")
        return {pod["spec"]["containers"][0]["image"] for pod in pods}

    until(lambda: images() == {f"{cluster.registry}/operator:{tag}"}, 120, images)
    wait_for_leader(cluster)


def check_refusal_to_resize(job):
    job.reaches("Running", resizable=False)
    done = job.namespace.kubectl("scale", f"tj/{job.name}", "--replicas=3", check=False)
    assert (done.returncode, "release 0.1.0" in done.stderr) == (1, True)


def check_stacks(job, user):
    """This version's command line gets the stack of each rank from the released coordinator."""

    def ranks_in_the_script():
        stacks = user.data("stacks", job.name)["stacks"]
        found = [stack for stack in stacks if "train.py" in str(stack["text"])]
        return sorted(rank for stack in found for rank in stack["ranks"])

    job.until(lambda: ranks_in_the_script() == [0, 1])


def check_verdict_of_a_crash(job, user):
    """The released coordinator's verdict reaches the status and the events while the job runs."""
    job.touch("crash-0", node=1)
    [failure] = job.reaches("Running", attempt=1, restarts=1)["failures"]
    found = [failure[key] for key in ("cause", "rank", "location", "message")]
    assert found == ["Exception", 1, "train.py:10", "ValueError: bad batch"]
    job.until(lambda: any(CRASH in message for _, message in job.events()))
    assert "rank 1, node 1" in user("why", job.name).stdout


def check_replacement_of_node_0(job, release):
    """The new pod has the released worker, which must understand what this operator hands over."""
    survivor = job.pod(1)["metadata"]["uid"]
    disruptions.delete(job.namespace, job.pod(0))
    job.reaches("Running", attempt=2)
    assert job.pod(0)["metadata"]["name"].endswith("-0-1")
    assert (worker_of(job, 0), job.pod(1)["metadata"]["uid"]) == (worker_source(release), survivor)
    for node in (0, 1):
        job.touch("finish", node)
    status = job.reaches("Succeeded", attempt=2, restarts=1, disruptions=1)
    assert [failure["cause"] for failure in status["failures"]] == ["Exception", "Disrupted"]


def check_resumption(job, user):
    """A resumed job gets this version's worker, and goes on from the released worker's history."""
    assert job.status["phase"] == "Suspended"
    user("resume", job.name)
    job.says("] attempt 1 ['--resume']")
    assert worker_of(job, 0) == worker_source(jobs.ROOT)
    job.reaches("Running", resizable=True)
    job.touch("finish")
    job.reaches("Succeeded", attempt=1, restarts=0, disruptions=0, failures=[])
