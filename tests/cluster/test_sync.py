"""`sync`, `restart` and holds, as a user who has only `edit`."""

import random

import pytest

from tests.support import disruptions
from tests.support.cluster import Job
from tests.support.waiting import until

SHOWS_ITS_VERSION = """
import os, sys, time
print("version {version} in attempt", os.environ["RANKWISE_ATTEMPT"], *sorted(os.listdir()))
open("written", "w").close()
{then}
"""


def save(user, version, then="time.sleep(600)"):
    (user.folder / "train.py").write_text(SHOWS_ITS_VERSION.format(version=version, then=then))


def start(user, *flags, nodes=2):
    image = f"--image={user.ns.cluster.torch_image}"
    user("run", "--detach", "--name=job", f"--nodes={nodes}", image, *flags, "python", "train.py")
    (job := Job(user.ns, "job")).says("version 0 in attempt 0", times=nodes)
    return job


def code_secrets(ns):
    return {
        one["metadata"]["name"] for one in ns.get("secrets", "--selector=rankwise.dev/revision")
    }


def test_new_code_reaches_running_pods_their_replacements_and_a_suspended_job(user, ns):
    save(user, 0)
    (user.folder / "notes").touch()
    job = start(user, "--exclude=notes", "--max-restarts=0")
    pods, first = job.pod_names(), code_secrets(ns)
    save(user, 1)
    (user.folder / "blob").write_bytes(random.Random(0).randbytes(3 * 2**20))
    assert user("sync", "job").stdout == "job runs revision 1, as attempt 1\n"
    job.says("version 1 in attempt 1 blob train.py written\n", times=2)
    (user.folder / "blob").unlink()
    second = code_secrets(ns) - first
    for version in (2, 3):
        save(user, version)
        user("sync", "job")
    assert user("restart", "job").stdout == "job runs revision 4, as attempt 4\n"
    job.says("version 3 in attempt 4 train.py written\n", times=2)
    assert job.pod_names() == pods
    assert (first <= code_secrets(ns), second & code_secrets(ns)) == (True, set())

    disruptions.delete(ns, job.pod(0))
    job.says("[rank 0] version 3 in attempt 5 train.py\n")
    job.suspend()
    assert "is suspended" in user("restart", "job", code=2).stderr
    save(user, 4, then="")
    assert "when it is resumed" in user("sync", "job").stdout
    user("resume", "job")
    job.reaches("Succeeded", attempt=6, revision=5, restarts=0)
    assert job.logs().count("version 4 in attempt 6") == 2
    assert "has succeeded already" in user("sync", "job", code=2).stderr


def test_a_sync_leaves_a_volume_in_the_folder_and_the_jobs_own_files(user, test_bed, tmp_path):
    (volume := tmp_path / "volume").mkdir()
    (volume / "dataset").write_text("precious")
    save(user, 0)
    job = start(user, f"--volume={volume}:/rankwise/work/data", nodes=1)
    (user.folder / "data").mkdir()
    for name in ("written", "data/dataset"):
        (user.folder / name).write_text("stale")
    job.until(lambda: "written" in user("shell", "job", "--", "ls").stdout)
    said = user("sync", "job").stderr
    assert "the new data/dataset is not used, since data is a volume" in said
    assert "the new written is not used, since the job has its own written" in said
    job.says("version 0 in attempt 1")
    assert (volume / "dataset").read_text() == "precious"


def test_a_sync_that_is_refused_changes_nothing(user, ns):
    save(user, 0)
    job = start(user, nodes=1)
    spec, secrets = ns.get("tj", "job")["spec"], code_secrets(ns)
    (user.folder / "train.py").rename(user.folder / "other.py")
    assert "names train.py, which this folder would not" in user("sync", "job", code=2).stderr
    ns.kubectl("create", "quota", "few", "--hard=secrets=3")
    until(lambda: ns.get("quota", "few")["status"])
    save(user, 1)
    (user.folder / "blob").write_bytes(random.Random(0).randbytes(3 * 2**20))
    assert "exceeded quota" in user("sync", "job", code=2).stderr
    assert (ns.get("tj", "job")["spec"], code_secrets(ns)) == (spec, secrets)
    job.patch(revision=1)
    job.says("version 0 in attempt 1 train.py written\n")


def test_each_save_sets_a_held_job_going_until_its_hold_is_ended(user, ns):
    save(user, 0, then="sys.exit(1)")
    job = start(user, "--max-restarts=0", "--hold=600", nodes=1)
    job.reaches("Held", "no restarts left")
    watcher = user.start("sync", "job", "--watch").says("watching")
    for version in (1, 2):
        (user.folder / ".train.py.swp").write_text(str(version))
        save(user, version, then="sys.exit(1)")
        watcher.says(f"runs revision {version}, as attempt {version}")
        job.reaches("Held", attempt=version)
    disruptions.delete(ns, job.pod(0))
    job.until(lambda: job.pod(0)["metadata"]["name"].endswith("-0-1"))
    job.until(lambda: job.pod(0)["status"]["phase"] == "Running")
    job.reaches("Held", "no restarts left", attempt=2)
    job.patch(failurePolicy={"holdSeconds": 0})
    job.reaches("Failed", "no restarts left", attempt=2, restarts=0, disruptions=0)
    assert watcher.ends().endswith("job has ended\n")


@pytest.mark.extended
def test_a_sync_needs_no_operator_and_reaches_a_spare(user, ns, operator_down):
    save(user, 0)
    job = start(user, "--spare-nodes=1")
    job.reaches("Running", spareNodes=1)
    with operator_down():
        save(user, 1)
        assert "as attempt 1" in user("sync", "job").stdout
        disruptions.delete(ns, job.pod(0))
        job.says("[rank 0] version 1 in attempt 2 train.py\n")


@pytest.mark.extended
def test_code_that_only_a_replacement_pod_has_spreads_from_there(user, ns):
    """As when the coordinator is lost right after the command has edited the spec."""
    save(user, 0)
    job = start(user)
    save(user, 1)
    script = (
        "from rankwise_cli.client import Client, coordinator, pack\n"
        "coordinator.upload = lambda *_: None\n"
        "print(Client().sync('job', pack(), timeout=0).message)"
    )
    assert "waiting for revision 1 to reach" in user.run("python", "-c", script).stdout
    disruptions.delete(ns, job.pod(1))
    job.says("version 1 in attempt 1", times=2)
