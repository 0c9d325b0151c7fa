"""Logs and files that outlast a job's pods."""

import pytest

from rankwise_cli.client import reader_pod
from tests.support import jobs, pod_specs
from tests.support.users import User

SPEAKS = """
    pod = os.uname().nodename
    open("whose", "w").write(pod)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"bye {ATTEMPT}"))
    print(os.environ["RANKWISE_JOB_NAME"], "is up in", ATTEMPT)
    while not os.path.exists(os.environ["RANKWISE_OUTPUT_DIR"] + "/end"):
        time.sleep(0.05)
"""
# The kubelet looks every 10 s for logs of over 10 MiB.
FLOODS = """
    number = 0
    while not os.path.exists(os.environ["RANKWISE_OUTPUT_DIR"] + "/end"):
        print(number := number + 1, "x" * 1000)
        time.sleep(0.02 if number > 11000 else 0)
    print("total", number)
"""


def keeping(source, volume, **spec):
    pod = pod_specs.host_folders(results=volume)
    return jobs.script(source, outputPath="/results", template={"spec": pod}, **spec)


@pytest.fixture
def volume(test_bed, tmp_path):
    (tmp_path / "results").mkdir()
    return tmp_path / "results"


def test_logs_and_files_outlast_a_suspension_and_the_last_pods(ns, user, volume, tmp_path):
    job = ns.apply(keeping(SPEAKS, volume, nodes=2, prepare="echo prepared | tee by-prepare"))
    job.says("job is up in 0", 2)
    [first], [folder] = job.pod_names(0), volume.iterdir()
    assert user("logs", "job").stdout.count("job is up in 0") == 2
    job.suspend()
    job.patch(suspend=False)
    job.says("job is up in 1", 2)
    last = job.pod(0)["metadata"]["name"]

    kubelets = User(ns, tmp_path, "view")("logs", "job").stdout
    assert "is up in 1" in kubelets
    assert "cannot read the rest of the log" in kubelets
    following = user.start("logs", "job", "-f").says("is up in 1", 2)
    (folder / "end").touch()
    assert "warnings" not in job.reaches("Succeeded")
    followed = following.ends().splitlines()

    ns.kubectl("delete", "pods", job.selector)
    lines = user("logs", "job").stdout.splitlines()
    assert sorted(lines) == sorted(followed)
    assert lines.count("[node 1 prepare] prepared") == 2
    said = [line for line in lines if line.startswith("[rank 1]")]
    assert said == ["[rank 1] job is up in 0", "[rank 1] bye 0", "[rank 1] job is up in 1"]
    assert user("logs", "job", "--rank=1", "--attempt=0").stdout.splitlines() == said[:2]
    copies = sorted(folder.glob("node-0*/*"))
    assert [(file.name, file.read_text()) for file in copies] == [("whose", last), ("whose", first)]
    job.until(lambda: not ns.read("pods", labelSelector=reader_pod.LABEL))


def test_a_job_without_code_names_a_file_that_ends_with_its_pod(ns):
    program = "import os; os.mkdir('out'); open('out/model.pt', 'w'); open('/tmp/scratch', 'w')"
    job = ns.apply(jobs.manifest(command=["python3", "-c", program], workingDir="/"))
    [warning] = job.reaches("Succeeded")["warnings"]
    assert warning["reason"] == "FilesNotKept"
    assert "the job wrote out/model.pt to" in warning["message"]


@pytest.mark.extended
def test_a_log_that_the_kubelet_has_cut_is_shown_whole(ns, user, volume):
    job = ns.apply(keeping(FLOODS, volume))
    job.until(lambda: (logs := job.logs()) and "[rank 0] 1 x" not in logs and " x" in logs)

    def numbers():
        lines = user("logs", "job", "--rank=0").stdout.splitlines()
        return [int(line.split()[2]) for line in lines if line.endswith("x")]

    so_far = numbers()
    assert so_far == list(range(1, max(len(so_far), 10000) + 1))
    (next(volume.iterdir()) / "end").touch()
    job.reaches("Succeeded")
    total = int(user("logs", "job", "--tail=1", "--rank=0").stdout.split()[-1])
    assert numbers() == list(range(1, total + 1))
