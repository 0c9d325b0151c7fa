"""What `shell`, `port-forward` and `cp` refuse, against an API server on loopback."""

import pytest

from tests.support.jobs import stored

NO_PODS = {"items": [], "metadata": {}}


@pytest.mark.parametrize(
    ("phase", "command", "words"),
    [
        ("Pending", "shell job", "node 0 of job has no running pod (Pending: no room)"),
        ("Failed", "shell job", "--hold"),
        ("Running", "shell job --node 2", "job has nodes 0 to 1, not 2"),
        ("Succeeded", "port-forward job 6006", "job has succeeded"),
        ("Running", "port-forward job 70000", "is no port"),
        ("Running", "port-forward job 1:2:3", "is no port"),
        ("Running", "port-forward job 8000:1 8000", "the same local port"),
        ("Succeeded", "cp tj/job:model.pt .", "run it with --output-path"),
        ("Succeeded", "cp . job:", "only to a running pod"),
        ("Running", "cp nope job:", "there is no nope on this computer"),
        ("Running", "cp a ./b:c", "exactly one side must be JOB:PATH"),
        ("Running", "cp job:a job:b", "exactly one side must be JOB:PATH"),
    ],
)
def test_a_refusal_says_why(rankwise, cluster, phase, command, words):
    job = stored(nodes=2, status={"phase": phase, "message": "no room"})
    cluster(job=lambda _: job.manifest(), pods=lambda _: NO_PODS)
    assert words in rankwise(*command.split(), code=2).stderr


@pytest.mark.parametrize(
    ("line", "offered"),
    [("shell j", "job"), ("port-forward j", "job"), ("cp j", "job:"), ("cp file j", "job:")],
)
def test_a_jobs_name_is_completed(rankwise, cluster, monkeypatch, line, offered):
    cluster(trainingjobs=lambda _: NO_PODS | {"items": [stored().manifest()]})
    monkeypatch.setenv("_ROOT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"root {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert rankwise().stdout.split() == [offered]
