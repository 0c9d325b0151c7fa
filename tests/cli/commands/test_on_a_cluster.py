"""Commands against an API server on loopback that holds one job."""

import json
import signal
import threading

import pytest

from rankwise_cli.client import Client
from rankwise_operator.plan import names
from tests.support.jobs import stored


def holding(job):
    return {"job": lambda _: job.manifest(), "pods": lambda _: {"items": [], "metadata": {}}}


@pytest.mark.parametrize("kind", ["tj", "TrainingJob", "trainingjob.rankwise.dev"])
def test_a_job_can_be_named_as_for_kubectl(rankwise, cluster, kind):
    cluster(**holding(stored()))
    assert rankwise("why", f"{kind}/job").stdout.startswith("job ")
    assert rankwise("delete", f"{kind}/job", "job").stdout == "job is deleted\n" * 2
    assert "is no job's name" in rankwise("why", "pod/job", code=2).stderr


@pytest.mark.parametrize(
    ("command", "suspend", "words", "patches"),
    [
        ("resume", False, "is not suspended", []),
        ("resume", True, "is being resumed", [False]),
        ("suspend", True, "is suspended already", []),
        ("suspend", False, "is being suspended", [True]),
    ],
)
def test_a_change_is_announced_only_if_there_is_one(
    rankwise, cluster, command, suspend, words, patches
):
    server = cluster(**holding(stored(suspend=suspend)))
    assert rankwise(command, "job").stdout == f"job {words}\n"
    assert [sent.body["spec"]["suspend"] for sent in server.requests if sent.body] == patches


def test_a_huge_jobs_pods_come_in_pages(cluster):
    job = stored(nodes=1200)

    def page(request):
        start = int(request.query.get("continue", 0))
        end = min(start + int(request.query["limit"]), 1200)
        items = [{"metadata": names.metadata(job, f"pod-{node}")} for node in range(start, end)]
        for node, item in enumerate(items, start):
            item["metadata"]["labels"] |= {
                names.NODE_LABEL: str(node),
                names.INCARNATION_LABEL: "0",
            }
        return {"items": items, "metadata": {"continue": str(end) if end < 1200 else ""}}

    server = cluster(pods=page)
    assert [pod.node for pod in Client().pods(job)] == list(range(1200))
    assert len(server.requests) == 3


@pytest.mark.parametrize("phase", ["Pending", "Running", "Restarting", "Suspended", "Later"])
@pytest.mark.parametrize("failures", [[], [{"attempt": 0, "cause": "Exception"}]])
def test_why_and_status_say_what_a_job_waits_for_in_every_phase(rankwise, cluster, phase, failures):
    status = {"phase": phase, "message": "waiting for node 1", "failures": failures}
    cluster(**holding(stored(status=status, suspend=phase == "Suspended")))
    for command in ("why", "status"):
        assert "waiting for node 1" in rankwise(command, "job").stdout
    assert json.loads(rankwise("why", "job", "-o", "json").stdout)["message"] == status["message"]


def test_run_and_why_say_that_a_missing_file_was_left_out(rankwise, cluster, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/vocab.json").touch()
    (tmp_path / ".gitignore").write_text("data/")
    error = "FileNotFoundError: [Errno 2] No such file or directory: 'data/vocab.json'"
    failure = {"attempt": 0, "cause": "Exception", "message": error, "hint": "check the path"}
    job = {"status": {"phase": "Failed", "message": "m", "attempt": 0, "failures": [failure]}}

    def create(request):
        job.update(request.body, metadata=request.body["metadata"] | {"uid": "u"})
        return job

    cluster(**holding(stored()) | {"job": lambda _: job}, trainingjobs=create, secrets=lambda _: {})
    said = rankwise("run", "--name=job", "--image=i", "python", "t.py", code=1).stderr
    for text in (said, rankwise("why", "job").stdout):
        assert "data/ was left out of the shipped code" in text
        assert "--include data/vocab.json" in text


def break_connection(_):
    raise ConnectionResetError


def test_a_job_that_is_left_without_its_code_is_named(rankwise, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.py").touch()
    created = stored().manifest()
    cluster(trainingjobs=lambda _: created, secrets=break_connection, job=break_connection)
    said = rankwise("run", "--name=job", "--image=i", "python", "t.py", code=2).stderr
    assert "end it with `rankwise delete job`" in " ".join(said.split())


def test_closing_the_terminal_during_the_upload_deletes_the_job(local, cluster):
    (local.folder / "t.py").touch()
    is_uploading, is_deleted = threading.Event(), threading.Event()
    cluster(
        trainingjobs=lambda _: stored().manifest(),
        secrets=lambda _: (is_uploading.set(), is_deleted.wait(60)),
        job=lambda request: {"done": request.command == "DELETE" and is_deleted.set()},
    )
    run = local.spawn("rankwise", "run", "--name=job", "--image=i", "python", "t.py")
    assert is_uploading.wait(60), run.output
    run.process.send_signal(signal.SIGHUP)
    run.finish(128 + signal.SIGHUP)
    assert is_deleted.is_set()
