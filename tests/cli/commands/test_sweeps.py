"""`list`, `wait` and `delete` for several jobs, against an API server on loopback."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from rankwise_cli.main import app
from tests.support.jobs import stored

HELD = {"phase": "Held", "message": "out of restarts"}


def listing(*jobs):
    """Answers for these jobs. Each is given as its states in turn, which a watch goes through."""
    states = {states[0].metadata.name: [job.manifest() for job in states] for states in jobs}

    def collection(request):
        name = request.query.get("fieldSelector", "").removeprefix("metadata.name=")
        if "watch" in request.query:
            events = [{"type": "MODIFIED", "object": job} for job in states[name][1:]]
            if name == "deleted":
                events.append({"type": "DELETED", "object": states[name][0]})
            return "".join(f"{json.dumps(event)}\n" for event in events).encode()
        items = [first for key, (first, *_) in states.items() if name in ("", key)]
        return {"items": items, "metadata": {"resourceVersion": "1"}}

    single = {name: lambda _, job=job: job for name, (job, *_) in states.items()}
    return single | {"trainingjobs": collection}


def through(name, *phases):
    return [stored(name, {"phase": phase, "message": "m"}, uid=name) for phase in phases]


def trial(name, arguments, **metrics):
    return [stored(name, {"progress": {"metrics": metrics}}, command=shlex.split(arguments))]


def test_a_wide_list_has_the_metrics_and_only_the_arguments_that_differ(rankwise, cluster):
    jobs = (
        trial(
            "a", "python t.py --lr 0.1 --wd 0.2 --shift -1 --amp seed=1", loss=0.123456, n=123456
        ),
        trial("b", "python t.py --lr 0.2 --wd 0.2 --shift -2 --amp seed=2", loss=2e-6),
        trial("c", "python t.py '--lr 0.1\n--wd 0.2' --shift -1 seed=1 \x1b[31m"),
    )
    server = cluster(**listing(*jobs))
    printed = rankwise("list", "-o", "wide", "-l", "sweep=lr", "-l", "seed in (1, 2)").stdout
    assert server.requests[0].query["labelSelector"] == "sweep=lr,seed in (1, 2)"
    assert [" ".join(line.split()[6:]) for line in printed.splitlines()] == [
        "LOSS N ARGUMENTS",
        "0.1235 123456 --lr 0.1 --shift -1 --amp seed=1",
        "2e-06 - --lr 0.2 --shift -2 --amp seed=2",
        "- - --lr 0.1 --shift -1 seed=1",
    ]


def test_delete_by_label_takes_only_the_very_jobs_that_matched(rankwise, cluster):
    server = cluster(**listing(through("a", "Failed"), through("b", "Running")))
    assert rankwise("delete", "-l", "a.io/sweep=lr,!keep").stdout == "a is deleted\nb is deleted\n"
    asked, *deletions = server.requests
    assert asked.query["labelSelector"] == "a.io/sweep=lr,!keep"
    assert [sent.body["preconditions"] for sent in deletions] == [{"uid": "a"}, {"uid": "b"}]


@pytest.mark.parametrize(
    "arguments",
    [
        *("", "-l ''", "-l ' '", "-l ,", "-l =", "-l =lr", "-l a=b,", "-l 'a=b#'", "-l 'a b'"),
        *("-l 'a in ()'", "-l a=b -l ''", "a -l a=b"),
        *("-l 'a!='", "-l 'a!=b'", "-l '!a'", "-l 'a notin (b,c)'"),
    ],
)
def test_a_selector_that_could_mean_everything_deletes_nothing(rankwise, cluster, arguments):
    server = cluster(**listing(through("a", "Running")))
    assert "-l" in rankwise("delete", *shlex.split(arguments), code=2).stderr
    assert not server.requests


@pytest.mark.parametrize(
    ("other", "flags", "code", "words"),
    [
        (through("b", "Succeeded"), "", 0, "b succeeded: m"),
        (through("b", "Running", "Failed"), "", 1, "b failed: m"),
        (through("deleted", "Running"), "", 1, "deleted was deleted"),
        (through("b", "Running", "Held", "Running", "Succeeded"), "", 0, "b is held; waiting"),
        (through("b", "Running", "Held", "Succeeded"), "--until-held", 1, "b held: m"),
        (through("b", "Pending"), "--timeout=1", 124, "after 1 s, b is still Pending"),
        # A sync is on its way, which the operator has yet to see.
        (
            [stored("b", HELD, uid="b", revision=1), *through("b", "Succeeded")],
            "--until-held",
            0,
            "b succeeded",
        ),
    ],
)
@pytest.mark.parametrize("by_label", [False, True])
def test_wait_reports_each_outcome_and_exits_with_the_worst(
    rankwise, cluster, other, flags, code, words, by_label
):
    cluster(**listing(through("a", "Running", "Succeeded"), other))
    jobs = ["-l", "sweep"] if by_label else [other[0].metadata.name, "tj/a", "a"]
    output = rankwise("wait", *jobs, *flags.split(), code=code).output
    assert words in output
    assert output.count("a succeeded") == 1


def test_waiting_for_no_job_is_not_a_success(rankwise, cluster):
    cluster(**listing())
    assert "matches sweep=lr" in rankwise("wait", "-l", "sweep=lr", code=2).stderr


@pytest.mark.parametrize("line", ["wait g", "delete a g", "run --replace --name g"])
def test_job_names_complete(cluster, monkeypatch, line):
    cluster(**listing(through("gpt", "Running"), through("a", "Running")))
    monkeypatch.setenv("_RANKWISE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"rankwise {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert CliRunner().invoke(app, [], prog_name="rankwise").stdout.split() == ["gpt"]
