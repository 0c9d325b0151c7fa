"""`rankwise logs` on a job with `outputPath`, against an API server on loopback."""

import contextlib
import io
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rankwise.protocol.outputs import LOG_START, LOGS_FOLDER, LogFile
from rankwise_cli.client import kept_logs, remote, volume, whole_logs
from rankwise_cli.errors import ClusterError
from rankwise_operator.decide import times
from rankwise_operator.plan.objects import NewPod
from tests.support import jobs, pods


class LocalProcess(io.RawIOBase):
    """Runs the program here that would run in a pod."""

    pod_name = "reader"

    def __init__(self, _api, _pod, source, *arguments):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = subprocess.Popen(
            [sys.executable, "-c", source, *arguments], bufsize=0, **streams
        )
        self.readinto, self.write = self._process.stdout.readinto, self._process.stdin.write

    def readable(self):
        return True

    def close(self):
        self._process.stdin.close()

    def wait(self):
        return code if (code := self._process.wait()) >= 0 else 128 - code

    def check(self):
        if self.wait():
            raise ClusterError(self._process.stderr.read().decode())


def stamped(lines):
    return "".join(f"{times.show(time)} {text}\n" for time, text in lines)


def start(time, attempt=0):
    return time, f"{LOG_START}{attempt}, and is kept in a file"


class Job:
    """A job of one rank on each node, with what its kubelets and its volume have."""

    def __init__(self, cluster, folder, monkeypatch):
        self.folder, self.visits, self.refusal = folder / LOGS_FOLDER, 0, None
        self.folder.mkdir(parents=True)
        self.pods, self._logs = [], {}
        self.set(attempt=0)
        cluster(
            job=lambda _: self.job.manifest(),
            trainingjobs=lambda _: {"items": [self.job.manifest()], "metadata": {}},
            pods=lambda _: {"items": self.pods, "metadata": {}},
            log=self._log,
        )
        monkeypatch.setattr(remote, "python", LocalProcess)
        monkeypatch.setattr(whole_logs, "LAG_SECONDS", 0.01)
        monkeypatch.setattr(volume, "mounted", self._mounted)

    def set(self, nodes=1, **status):
        status = {"phase": "Running", "outputPath": str(self.folder.parent)} | status
        self.job = jobs.stored(outputPath="/results", nodes=nodes, status=status)

    def keep(self, lines, index=0, incarnation=0, uid=jobs.UID):
        name = LogFile.of("job", uid, index, incarnation, lines[0][0]).name
        (self.folder / name).write_text(stamped(lines))
        return self.folder / name

    def add_pod(self, started, lines, index=0, incarnation=0):
        state = {"running": {"startedAt": times.show(started)}}
        pod = pods.pod(state, NewPod(index, incarnation), job=self.job)
        pod.manifest["metadata"]["creationTimestamp"] = times.show(started)
        self.pods.append(pod.manifest)
        self._logs[pod.name] = lines

    def _log(self, request):
        lines = self._logs[request.path.partition("/log?")[0].rpartition("/")[2]]
        return stamped(lines[-int(request.query.get("tailLines", 0)) :]).encode()

    @contextlib.contextmanager
    def _mounted(self, *_, **__):
        self.visits += 1
        if self.refusal:
            raise self.refusal
        self.on_visit()
        yield "reader"

    def on_visit(self):
        pass


@pytest.fixture
def job(cluster, tmp_path, monkeypatch):
    return Job(cluster, tmp_path / "job", monkeypatch)


@pytest.fixture
def logs(rankwise):
    """The last word of each line."""

    def read(*flags):
        return [line.split()[-1] for line in rankwise("logs", "job", *flags).stdout.splitlines()]

    return read


FIRST = [
    start(100),
    (110, "[rank 0] a"),
    (120, "[rankwise] output of attempt 1"),
    (121, "[rank 0] b"),
    (140, "[rank 0] c"),
]
SECOND = [start(200, attempt=2), (201, "[node 0 prepare] d"), (300, "[rank 0] e")]


def test_the_volume_is_left_alone_while_the_kubelet_has_everything(job, logs):
    job.add_pod(100, FIRST)
    assert (logs(), job.visits) == (list("abc"), 0)


def test_a_job_that_has_just_been_submitted_needs_no_volume(job, logs):
    job.set(phase="Pending")
    assert logs() == []
    job.add_pod(100, [])
    assert (logs(), job.visits) == ([], 0)


@pytest.mark.parametrize("dropped", range(1, len(FIRST) + 1))
def test_what_the_kubelet_has_dropped_comes_from_the_volume(job, logs, dropped):
    job.set(attempt=1)
    job.keep(FIRST)
    job.add_pod(100, FIRST[dropped:])
    assert (logs(), logs("--attempt=1"), logs("--tail=2")) == (list("abc"), list("bc"), list("bc"))


def test_a_log_that_was_cut_just_now_waits_for_its_copy(job, logs, monkeypatch):
    job.keep(FIRST[:2])
    job.add_pod(100, FIRST[-1:])
    monkeypatch.setattr(whole_logs, "time", SimpleNamespace(sleep=lambda _: job.keep(FIRST)))
    assert logs() == list("abc")


@pytest.mark.parametrize(
    ("status", "incarnation"), [({"incarnations": "2x1"}, 1), ({"placement": {"number": 1}}, 0)]
)
def test_a_pod_that_is_gone_comes_before_its_successor(job, logs, status, incarnation):
    job.set(attempt=2, **status)
    job.keep(FIRST)
    job.keep(SECOND[:2], incarnation=incarnation)
    job.add_pod(200, SECOND, incarnation=incarnation)
    assert (logs("--tail=1"), job.visits) == (["e"], 0)
    assert (logs(), logs("--tail=3")) == (list("abcde"), list("cde"))
    assert [logs(f"--attempt={n}") for n in range(3)] == [["a"], ["b", "c"], ["d", "e"]]


def test_a_job_without_pods_has_its_own_lines_and_not_an_earlier_jobs(job, logs):
    job.set(nodes=2, attempt=1, phase="Succeeded")
    job.keep([start(1), (2, "[rank 0] earlier")], uid="99999999")
    job.keep(FIRST)
    with job.keep([start(100), (130, "[rank 1] other")], index=1).open("a") as file:
        file.write(stamped([(150, "[rank 1] cut short")])[:-3])
    (job.folder / "notes.txt").touch()
    assert logs() == logs("-f") == ["a", "b", "other", "c"]
    assert logs("--rank=1") == logs("--node=1") == ["other"]


def test_the_end_of_a_long_log_is_all_that_tail_downloads(job, logs, tmp_path):
    job.set(attempt=0, phase="Failed")
    file = job.keep([(100, f"[rank 0] {number}") for number in range(20000)])
    assert logs("--tail=2") == ["19998", "19999"]
    kept_logs.download(None, "", str(job.folder.parent), list, 2, tmp_path)
    assert 0 < (tmp_path / file.name).stat().st_size < file.stat().st_size / 5


def test_a_pod_that_starts_meanwhile_is_not_taken_for_one_that_is_gone(job, logs):
    job.set(attempt=1, placement={"number": 1})
    job.keep(FIRST)
    job.keep(SECOND)
    job.on_visit = lambda: job.add_pod(200, SECOND)
    assert logs() == list("abc")


@pytest.mark.parametrize("obstacle", ["rights", "missing", "hanging"])
def test_without_the_volume_the_kubelets_part_is_shown_with_the_reason(
    job, rankwise, monkeypatch, obstacle
):
    job.add_pod(100, FIRST[-1:])
    (file := job.keep(FIRST)).unlink()
    if obstacle == "rights":
        job.refusal = ClusterError(words := "cannot create pods/exec", 403)
    elif obstacle == "missing":
        job.folder.rmdir()
        words = "No such file or directory"
    else:
        monkeypatch.setattr(kept_logs, "VOLUME_SECONDS", 1)
        os.mkfifo(file)
        words = "has not answered for 1 s"
    line, notice, *_ = rankwise("logs", "job").stdout.splitlines()
    assert line == "[rank 0] c"
    assert notice.startswith("[rankwise] cannot read the rest of the log")
    assert words in notice
