"""`rankwise run --replace`, as a user who has only `edit`."""

import json

import pytest

from tests.support import jobs
from tests.support.cluster import Job, enforce_restricted
from tests.support.waiting import until

# It holds a lock for as long as it lives, so a second job that overlapped with it would fail.
TRAINS = f"""
import fcntl, os, pathlib, sys, time
fcntl.flock(lock := open("/data/lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
{jobs.IMPORT_TORCH}
import rankwise
version, total = sys.argv[1], torch.zeros(())
state = rankwise.keep(total=total)
print(version, "begins at", state.step, "with", int(total), sys.argv[2:])
pathlib.Path(os.environ["RANKWISE_OUTPUT_DIR"], version).touch()
while version != "last":
    time.sleep(0.05)
    total += 1
    pathlib.Path(f"/data/{{version}}").write_text(str(state.step + 1))
    pathlib.Path(f"{{version}}.txt").write_text(str(state.step + 1))
    state.commit()
    assert not os.path.exists(f"/data/{{version}}-fails")
"""
# It takes its time to stop, for as long as the test likes.
LINGERS = """
import fcntl, os, signal, time
fcntl.flock(lock := open("/data/lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("is up")
while not os.path.exists("/data/go"):
    if signal.sigtimedwait([signal.SIGTERM], 0.1):
        open("/data/stopping", "w").close()
"""


@pytest.fixture
def data(tmp_path, test_bed):
    (folder := tmp_path / "data").mkdir()
    return folder


@pytest.fixture
def run(ns, data):
    """The start of a command that replaces the job `job`."""
    image = f"--image={ns.cluster.torch_image}"
    return "run", "--replace", "--name=job", image, "--max-restarts=0", f"--volume={data}:/data"


KEEPS = "--checkpoint=/data/checkpoints", "--output-path=/data/out", "--resume-arg=again"


def stored(ns):
    return ns.get("tj", "job")


def takes_steps(job):
    job.until(lambda: job.status.get("checkpoint", {}).get("step"))


def test_a_new_job_goes_on_at_the_very_step_at_which_the_old_one_stopped(user, ns, run, data):
    (user.folder / "train.py").write_text(TRAINS)
    user(*run, *KEEPS, "-d", "python", "train.py", "first")
    job = Job(ns, "job")
    takes_steps(job)
    before = stored(ns)
    for flags, words in [
        ((*run[:-1], *KEEPS), "mount that as the old job does"),
        ((*run, *KEEPS, "--volume=typo:/more"), "needs the PersistentVolumeClaim typo"),
        ((*run, *KEEPS, "--set=metadata.labels.a=b c"), "metadata.labels: Invalid value"),
        ((*run, *KEEPS, "--set=spec.template.spec.dnsPolicy=No"), "pods would be refused"),
    ]:
        said = user(*flags, "--resume", "python", "train.py", "last", code=2).stderr
        assert words in said
        assert "job has not been touched" in said
    assert stored(ns)["metadata"]["generation"] == before["metadata"]["generation"]

    done = user(*run, *KEEPS, "--resume", "python", "train.py", "last")
    step = (data / "first").read_text()
    assert f"last begins at {step} with {step} ['again']" in done.stdout
    assert f"takes over the checkpoint of step {step}" in done.stderr
    assert job.status["outputPath"] == before["status"]["outputPath"]
    [folder] = (data / "out").iterdir()
    assert {"first", "last"} <= {path.name for path in folder.iterdir()}
    assert (folder / "node-0/first.txt").read_text() == step

    # That job has finished, and has written no checkpoint of its own.
    planned = user(*run, *KEEPS, "--resume", "--dry-run", "-o", "json", "python", "train.py")
    spec = json.loads(planned.stdout)["spec"]
    assert spec["checkpoint"]["from"] == before["status"]["checkpoint"]["path"]
    assert spec["takesOver"] == folder.name
    anew = user(*run, "--no-code", "true")
    assert f"the old job leaves the outputs in /data/out/{folder.name}" in anew.stderr


@pytest.mark.extended
@pytest.mark.parametrize("phase", ["Held", "Suspended", "Failed"])
def test_a_job_without_ranks_hands_over_its_checkpoint(user, ns, run, data, phase):
    (user.folder / "train.py").write_text(TRAINS)
    user(*run, *KEEPS, f"--hold={600 * (phase == 'Held')}", "-d", "python", "train.py", "first")
    job = Job(ns, "job")
    takes_steps(job)
    if phase == "Suspended":
        job.suspend()
    else:
        (data / "first-fails").touch()
    written = job.reaches(phase)["checkpoint"]
    step = written["step"]
    if phase == "Held":
        run = *run, f"--checkpoint-from={written['path']}"
        assert "job held" in user("wait", "job", "--until-held", code=1).stdout
    done = user(*run, *KEEPS, "--resume", "python", "train.py", "last")
    assert f"last begins at {step} with {step}" in done.stdout


@pytest.mark.extended
def test_state_that_is_only_in_memory_is_not_given_up(user, ns, run):
    (user.folder / "train.py").write_text(TRAINS)
    flags = *run, "--output-path=/data/out"
    user(*flags, "-d", "python", "train.py", "first")
    job = Job(ns, "job")
    job.until(lambda: job.status.get("checkpoint", {}).get("snapshotStep"))
    said = user(*flags, "--resume", "python", "train.py", "last", code=2).stderr
    assert "only in its pods' memory" in said
    assert not stored(ns)["spec"]["suspend"]


@pytest.mark.extended
def test_an_interrupted_replacement_can_be_repeated(user, ns, run, data):
    (user.folder / "train.py").write_text(LINGERS)
    user(*run, "-d", "python", "train.py")
    Job(ns, "job").says("is up")
    uid = stored(ns)["metadata"]["uid"]
    session = user.start(*run, "python", "train.py")
    until((data / "stopping").exists, 60, lambda: session.output)
    assert "job is still there" in session.ctrl_c()
    assert stored(ns)["metadata"]["uid"] == uid
    session = user.start(*run, "python", "train.py").says("stopping the old job")
    (data / "go").touch()
    assert "job succeeded" in session.ends()
    assert stored(ns)["metadata"]["uid"] != uid


@pytest.mark.extended
def test_the_pods_of_a_job_that_was_just_deleted_are_waited_for(user, ns, run, data):
    (user.folder / "train.py").write_text(LINGERS)
    user(*run, "-d", "python", "train.py")
    Job(ns, "job").says("is up")
    user("delete", "job")
    assert "no job job" in user(*run, "--resume", "python", "train.py", code=2).stderr
    session = user.start(*run, "python", "train.py").says("waiting for the pods of the old job")
    assert not ns.get("tj")
    (data / "go").touch()
    session.ends()


@pytest.mark.extended
def test_a_job_is_replaced_in_a_namespace_that_has_room_for_only_one(user, ns, test_bed):
    ns.kubectl("create", "quota", "one", "--hard=count/trainingjobs.rankwise.dev=1")
    until(lambda: ns.get("quota", "one")["status"].get("used"), 120)
    enforce_restricted(ns.cluster, ns.name)
    run = "run", "--replace", "--name=job", f"--image={ns.cluster.torch_image}", "--no-code"
    user(*run, "--restricted", "-d", "sleep", "600")
    Job(ns, "job").reaches("Running")
    assert "violates PodSecurity" in user(*run, "true", code=2).stderr
    user(*run, "--restricted", "true")
