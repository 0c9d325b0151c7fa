"""Commands on a job that has spares or changes its size, against an API server on loopback."""

import json

import pytest
import yaml

from rankwise.protocol.queries import NodeView, Stack
from rankwise.protocol.rank_state import RankActivity
from rankwise_cli.client import coordinator
from rankwise_cli.client.snapshot import Snapshot
from rankwise_cli.errors import ClusterError
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names, objects
from rankwise_operator.plan.objects import NewPod
from rankwise_operator.plan.template import pod_template
from tests.support.jobs import manifest, stored
from tests.support.pods import RUNNING

LIVE = {"phase": "Running", "message": "m", "attempt": 1, "incarnations": "1x3", "resizable": True}
SWAPPED = LIVE | {"nodes": 2, "movedNodes": {"2": 0}, "spareNodes": 1}
SHORT = LIVE | {"nodes": 2}


def running(job, index):
    made = objects.pod(job, pod_template(job, "10.0.0.1"), NewPod(index))
    made["spec"]["nodeName"] = f"gpu-{index}"
    trainer = {"name": "trainer", "state": RUNNING, "containerID": "1", "ready": True}
    return made | {"status": {"phase": "Running", "containerStatuses": [trainer]}}


def variables(pod):
    return {variable["name"]: variable.get("value") for variable in Pod(pod).container["env"]}


@pytest.fixture
def serve(cluster):
    """Serves a job that takes patches, with three running pods and their logs by pod index."""

    def start(job, logs=()):
        document, pods = job.manifest(), [running(job, index) for index in range(3)]

        def patched(request):
            document["spec"] |= request.body["spec"] if request.body else {}
            return document

        def log(request):
            lines = logs[int(request.path.partition("/log")[0].split("-")[-2])]
            return "".join(
                f"1970-01-01T00:00:0{second}Z {text}\n" for second, text in lines
            ).encode()

        listed = {"items": pods, "metadata": {}}
        jobs = {"items": [document], "metadata": {}}
        secret = {names.lasting_name(job): lambda _: {"data": {"token": ""}}}
        return cluster(
            job=patched, pods=lambda _: listed, trainingjobs=lambda _: jobs, log=log, **secret
        )

    return start


@pytest.fixture
def forwards(monkeypatch):
    """Records the pod and the port of each port forward, and lets it fail."""
    asked = []

    def forward(_, pod, port):
        asked.append((pod.rpartition("/")[2], port))
        raise ClusterError("no route")

    monkeypatch.setattr("rankwise_cli.client.api.Api.forward", forward)
    return asked


def patches(server):
    return [sent.body["spec"] for sent in server.requests if sent.body]


@pytest.mark.parametrize(
    ("flags", "spec"),
    [
        (
            "--nodes 4 --min-nodes 2 --spare-nodes 1 --lease-seconds 6 a",
            {"nodes": 4, "minNodes": 2, "spareNodes": 1, "leaseSeconds": 6},
        ),
        ("--min-nodes 2 torchrun --nnodes 2:4 a", {"nodes": 4, "minNodes": 2}),
        ("torchrun --nnodes 2:4 a", {"nodes": 2}),
    ],
)
def test_the_flags_for_size_become_fields(rankwise, flags, spec):
    printed = yaml.safe_load(rankwise("run", "--dry-run", "--image=i", *flags.split()).stdout)
    assert printed["spec"] == spec | {"image": "i", "command": printed["spec"]["command"]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--min-nodes 2 a", "--min-nodes cannot exceed --nodes"),
        ("--nodes 2 --min-nodes 1 --queue q a", "--min-nodes cannot be below --nodes under Kueue"),
        ("--min-nodes 1 torchrun --nnodes 4 a", "but --min-nodes is 1; write --nnodes=1:4"),
        ("--lease-seconds 2 a", "--lease-seconds': Input should be greater than or equal to 5"),
    ],
)
def test_a_bad_size_is_refused_in_terms_of_flags(rankwise, flags, words):
    assert words in rankwise("run", "--dry-run", "--image=i", *flags.split(), code=2).stderr


def test_render_refuses_a_minimum_under_kueues_label(rankwise, tmp_path):
    job = manifest(nodes=2, minNodes=1)
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "q"}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert "fixed group" in rankwise("render", "-f", "job.yaml", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "sent", "words"),
    [
        ("4", [{"nodes": 4}], "now asks for 4 nodes x 1 rank, at least 2 nodes, 1 spare"),
        ("1 --min-nodes 1", [{"nodes": 1, "minNodes": 1}], "now asks for 1 node x 1 rank, 1 spare"),
        ("3 --spare-nodes 0", [{"spareNodes": None}], "3 nodes x 1 rank, at least 2 nodes"),
        ("3 --spare-nodes 1", [], "already asks for 3 nodes x 1 rank, at least 2 nodes, 1 spare"),
    ],
)
def test_scale_patches_only_what_changes(rankwise, serve, arguments, sent, words):
    server = serve(stored(nodes=3, minNodes=2, spareNodes=1, status=LIVE))
    assert rankwise("scale", "tj/job", *arguments.split()).stdout.endswith(f"{words}\n")
    assert patches(server) == sent


KUEUE = {"scheduling": {"gang": "Kueue"}}


@pytest.mark.parametrize(
    ("spec", "status", "nodes", "words"),
    [
        ({}, {}, 0, "suspend it"),
        ({}, {}, 5000, "from 1 to 4096"),
        ({"minNodes": 2}, {}, 1, "give --min-nodes 1 or less"),
        ({}, {"phase": "Succeeded"}, 4, "has succeeded already"),
        (KUEUE, {"resizable": False}, 4, "suspend the job, edit it"),
        ({}, {"resizable": None}, 4, "release 0.1.0"),
        ({"suspend": True}, {"resizable": False}, 4, "once it is Suspended"),
        (KUEUE | {"minNodes": 3, "suspend": True}, {"phase": "Suspended"}, 4, "--min-nodes 4"),
    ],
)
def test_scale_refuses_with_the_reason(rankwise, serve, spec, status, nodes, words):
    server = serve(stored(nodes=3, status=LIVE | status, **spec))
    assert words in rankwise("scale", "job", str(nodes), code=2).stderr
    assert patches(server) == []


def test_a_job_of_fixed_size_can_be_scaled_while_it_is_suspended(rankwise, serve):
    status = LIVE | {"phase": "Suspended", "resizable": False}
    server = serve(stored(suspend=True, status=status, **KUEUE))
    rankwise("scale", "job", "4")
    assert patches(server) == [{"nodes": 4}]


@pytest.mark.usefixtures("forwards")
def test_status_and_list_show_a_swap_and_the_spare(rankwise, serve):
    serve(stored(nodes=2, spareNodes=1, status=SWAPPED))
    lines = [" ".join(line.split()) for line in rankwise("status", "job").stdout.splitlines()]
    assert {"node 0 (pod 2) ● 0 gpu-2", "node 1 ● 1 gpu-1", "pod 0 ready gpu-0"} <= set(lines)
    live = json.loads(rankwise("status", "job", "-o", "json").stdout)["live"]
    assert [pod["pod_index"] for pod in live["nodes"] + live["spares"]] == [2, 1, 0]
    assert rankwise("list").stdout.splitlines()[1].split()[2:4] == ["2x1", "1/1"]


@pytest.mark.usefixtures("forwards")
def test_a_job_below_its_size_says_so(rankwise, serve):
    serve(stored(nodes=4, minNodes=2, status=SHORT))
    shown = rankwise("status", "job").stdout
    assert "2 of 4 nodes x 1 rank" in shown
    assert "Other pods  1 ready, 1 starting" in shown
    assert "2x1 of 4x1" in rankwise("list").stdout
    assert "it trains on 2 of 4 nodes" in rankwise("why", "job").stdout


def test_the_coordinators_view_wins_over_a_status_that_is_behind():
    views = {
        0: NodeView(0, True, runs_node=0),
        1: NodeView(1, True, is_spare=True),
        2: NodeView(2, True, is_spare=True, is_warm=True),
        3: NodeView(3, True, runs_node=1),
    }
    snapshot = Snapshot(stored(nodes=2, spareNodes=2, status=SWAPPED), {}, views)
    assert [node.pod_index for node in snapshot.nodes()] == [0, 3]
    assert [spare.state for spare in snapshot.spares()] == ["warming", "ready"]


@pytest.mark.parametrize("command", ["status", "stacks"])
@pytest.mark.parametrize("index", [None, 2])
def test_queries_go_to_the_coordinators_pod(rankwise, serve, forwards, command, index):
    name = names.pod_name(stored(), index or 0, 0)
    serve(stored(nodes=3, status=LIVE | {"coordinatorPod": index and name}))
    rankwise(command, "job", code=2 if command == "stacks" else 0)
    assert [pod for pod, _ in forwards] == [name]


def test_a_coordinator_that_has_moved_is_found_on_its_pods_own_port(rankwise, serve, monkeypatch):
    status = LIVE | {"coordinatorPod": "a-pod-that-has-gone"}
    job = stored(nodes=3, template={"spec": {"hostNetwork": True}}, status=status)
    serve(job)
    ports = [variables(running(job, index))["RANKWISE_LISTEN_PORT"] for index in range(3)]

    async def converse(port, *_):
        if str(port) != ports[2]:
            raise coordinator.Redirected(2)
        return [Stack((0, 1, 2), RankActivity.BUSY, "a.py:1", "")]

    monkeypatch.setattr("rankwise_cli.client.api.Api.forward", lambda _, pod, port: port)
    monkeypatch.setattr(coordinator, "converse", converse)
    assert len(set(ports)) == 3
    assert "at a.py:1" in rankwise("stacks", "job").stdout


def test_logs_find_a_node_in_each_pod_that_ran_it(rankwise, serve):
    logs = [
        [(1, "[rank 0] before"), (4, "[rankwise] pod 0 is a spare in attempt 1")],
        [(2, "[rank 1] other")],
        [(5, "[rankwise] pod 2 is node 0 of 2 in attempt 1"), (6, "[rank 0] after")],
    ]
    serve(stored(nodes=2, spareNodes=1, status=SWAPPED), logs)
    assert len(rankwise("logs", "job").stdout.splitlines()) == 5
    assert rankwise("logs", "job", "--rank=0").stdout == "[rank 0] before\n[rank 0] after\n"
    of_node = rankwise("logs", "job", "--node=0").stdout.splitlines()
    assert of_node == [logs[0][0][1], logs[2][0][1], logs[2][1][1]]
    assert "has nodes 0 to 1, not 2" in rankwise("logs", "job", "--node=2", code=2).stderr


def test_logs_still_have_the_ranks_from_before_scaling_down(rankwise, serve):
    serve(stored(nodes=2, status=SHORT), [[], [], [(1, "[rank 2] once")]])
    assert rankwise("logs", "job", "--rank=2").stdout == "[rank 2] once\n"
