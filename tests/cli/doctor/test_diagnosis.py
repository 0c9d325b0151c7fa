"""What `rankwise doctor` concludes from a test job's status and log, and how it shows that."""

import itertools
import json
import random

import pytest

from rankwise_cli.doctor import job as test_job
from rankwise_cli.doctor import report
from rankwise_cli.doctor.benchmark import pairs, records
from rankwise_cli.doctor.benchmark.records import AllReduce, Matmul, Network, Placement, SumCheck
from rankwise_cli.doctor.diagnosis import diagnose
from rankwise_cli.doctor.observations import Observations
from rankwise_cli.doctor.tracker import GiveUp, Tracker
from rankwise_cli.manifests.flags import Flags
from rankwise_cli.views import terminal
from rankwise_operator.api.status import Condition, Failure, Status

CRASH = Failure(
    attempt=0, cause="ExitCode", exit_code=records.CRASH_EXIT_CODE, recovery_seconds=2.5, warm=True
)


def job(nodes=2, gpus=1, phase="Succeeded", failures=(CRASH,), message="done", **status):
    built = test_job.build(Flags(image="i", nodes=nodes, gpus=gpus), None, 600)
    status = Status(phase=phase, failures=list(failures), message=message, **status)
    return built.model_copy(update={"status": status})


def measured(
    nodes,
    gpus,
    matmul=lambda rank: 1,
    inside=lambda node: 1,
    between=lambda *nodes: 1,
    link=lambda *ranks: 1,
    model=lambda rank: "H100",
    machine=lambda node: f"gpu-{node}",
    more=(),
):
    """A job's log, as read. Each function gives a speed as a share of the normal one."""
    procs, found = gpus or 1, []

    def timed(scope, members, ranks, share):
        found.append(AllReduce(scope, members, ranks, 2**28, 0.001 / share))

    for rank in range(nodes * procs):
        node, local = divmod(rank, procs)
        gpu = (model(rank), f"GPU-{rank}") if gpus else ()
        found.append(Placement(rank, node, local, machine(node), "2.9.0", *gpu))
        found += [SumCheck(rank, 0, 100), Matmul(rank, "bfloat16", 700 * matmul(rank))]
    timed(records.WORLD, (), nodes * procs, 1)
    for node in range(nodes):
        if nodes > 1 and procs > 1:
            timed(records.NODE, (node,), procs, inside(node))
        for pair in itertools.combinations(range(node * procs, (node + 1) * procs), 2):
            if procs > 2:
                timed(records.GPU_PAIR, pair, 2, link(*pair))
    for pair in itertools.chain(*pairs.rounds(nodes, pairs.NODE_ROUNDS)) if nodes > 2 else ():
        timed(records.NODE_PAIR, pair, 2 * procs, between(*pair))
    return log(*(f"[rank 0] {records.as_line(record)}" for record in [*found, *more]))


def log(*lines, into=None):
    seen = into or Observations()
    for line in lines:
        seen.read(line)
    return seen


def slow(*members, share=0.5):
    """For whatever includes one of these members."""
    return lambda *involved: share if set(involved) & set(members) else 1


def noisy(seed):
    generator = random.Random(seed)
    return lambda *_: generator.uniform(0.85, 1.05)


def named(findings, severity):
    return [(f.reason, *(f.ranks or f.nodes)) for f in findings if f.severity == severity]


SPEEDS = {
    "one GPU": (1, 1, {}, []),
    "noise on 300 nodes": (
        *(300, 4),
        {"matmul": noisy(1), "inside": noisy(2), "between": noisy(3), "link": noisy(4)},
        [],
    ),
    "a throttled GPU": (2, 8, {"matmul": slow(11, share=0.7)}, [("SlowGpu", 11)]),
    "the slower of two GPUs": (1, 2, {"matmul": slow(0)}, [("SlowGpu", 0)]),
    "a node of older GPUs": (
        *(4, 2),
        {
            "model": lambda rank: "A100" if rank < 2 else "H100",
            "matmul": slow(0, 1, share=0.3),
            "inside": slow(0, share=0.3),
            "between": slow(0, share=0.3),
        },
        [],
    ),
    "a slow GPU among mixed models": (
        *(2, 4),
        {
            "model": lambda rank: f"model {rank // 4}",
            "matmul": lambda rank: [1, 0.5, 1, 1, 3, 3, 3, 3][rank],
        },
        [("SlowGpu", 1)],
    ),
    "one of three machines": (3, 1, {"between": slow(1)}, [("SlowMachine", 1)]),
    "three of 301 machines": (
        *(301, 1),
        {"between": slow(0, 150, 300)},
        [("SlowMachine", 0), ("SlowMachine", 150), ("SlowMachine", 300)],
    ),
    "a sound machine that met only slow ones": (
        *(40, 1),
        {"between": slow(30, 32, 34)},  # the partners of node 9
        [("SlowMachine", 30), ("SlowMachine", 32), ("SlowMachine", 34)],
    ),
    "two nodes to a machine, which are quick with each other": (
        *(4, 2),
        {
            "machine": lambda node: f"gpu-{node // 2}",
            "between": lambda a, b: 9 if a // 2 == b // 2 else 1,
        },
        [],
    ),
    "nodes that share a machine's network card": (
        *(8, 1),
        {"machine": lambda node: f"gpu-{max(node, 1)}", "between": slow(0, 1)},
        [],
    ),
    "a GPU's link, which also slows its node and that node's pairs": (
        *(4, 8),
        {"link": slow(10), "inside": slow(1), "between": slow(1)},
        [("SlowGpuLink", 10)],
    ),
    "GPUs that are bridged in twos": (
        2,
        8,
        {"link": lambda a, b: 9 if a // 2 == b // 2 else 1},
        [],
    ),
    "GPUs on two sockets": (1, 8, {"link": lambda a, b: 1 if a // 4 == b // 4 else 0.4}, []),
    "a node that is slow inside": (
        3,
        2,
        {"inside": slow(2), "between": slow(2)},
        [("SlowWithinNode", 2)],
    ),
    "busy CPUs": (4, 0, {"matmul": slow(1, share=0.4), "between": slow(2, share=0.4)}, []),
}


@pytest.mark.parametrize(("nodes", "gpus", "speeds", "faults"), SPEEDS.values(), ids=SPEEDS)
def test_only_what_is_slow_beside_its_like_is_a_fault(nodes, gpus, speeds, faults):
    findings = diagnose(job(nodes, gpus), measured(nodes, gpus, **speeds))
    assert (named(findings, "fault"), named(findings, "warning")) == (faults, [])
    assert all(
        finding.remedy and finding.machines for finding in findings if finding.severity == "fault"
    )


@pytest.mark.parametrize(
    ("nodes", "gpus", "speeds", "warnings"),
    [
        (4, 1, {"between": lambda *pair: 0.3 if pair == (1, 2) else 1}, [("SlowLink", 1, 2)]),
        (4, 1, {"between": slow(0, 1, share=0.3)}, [("SlowLink", 0, 1, 2, 3)]),
        (4, 0, {"matmul": slow(3, share=0.1)}, [("SlowCpu", 3)]),
        (4, 0, {"between": slow(3, share=0.1)}, [("SlowMachine", 3)]),
    ],
)
def test_what_may_have_an_innocent_cause_is_a_warning(nodes, gpus, speeds, warnings):
    findings = diagnose(job(nodes, gpus), measured(nodes, gpus, **speeds))
    assert (named(findings, "fault"), named(findings, "warning")) == ([], warnings)


@pytest.mark.parametrize(
    ("nodes", "gpus", "layout", "notes"),
    [
        (3, 2, {}, []),
        (2, 2, {}, ["TooFewNodes"]),
        (1, 1, {}, ["TooFewGpus"]),
        (3, 2, {"machine": lambda _: "gpu-0"}, ["OneMachine"]),
        (3, 2, {"model": lambda rank: f"model {rank // 2}"}, ["MixedGpus"]),
    ],
)
def test_it_says_what_the_job_could_not_show(nodes, gpus, layout, notes):
    findings = diagnose(job(nodes, gpus), measured(nodes, gpus, **layout))
    assert [finding.reason for finding in findings] == notes


@pytest.mark.parametrize(
    ("network", "remedy"),
    [
        (Network(1, ("NET/Socket",)), None),
        (Network(1, ("NET/IB/GDRDMA",), ("mlx5_0",), True), None),
        (Network(1, ("P2P",), ("mlx5_0",), True), None),
        (Network(1, ("NET/Socket",), ("mlx5_0",), False), "--profile"),
        (Network(1, ("NET/Socket",), ("mlx5_0",), True), "libibverbs"),
        (Network(1, ("NET/Socket",), (), True, "NCCL_IB_DISABLE=1"), "NCCL_IB_DISABLE=1 turns"),
    ],
)
def test_sockets_beside_rdma_devices_get_a_warning(network, remedy):
    findings = diagnose(job(3), measured(3, 1, more=[network]))
    assert named(findings, "warning") == ([("SocketFallback", 1)] if remedy else [])
    assert all(remedy in finding.remedy for finding in findings)


def test_wrong_sums_missing_results_and_missing_gpus_are_faults():
    wrong = measured(2, 1, more=[SumCheck(1, 7, 100)])
    assert named(diagnose(job(), wrong), "fault") == [("WrongSum", 1)]
    assert named(diagnose(job(3), measured(2, 1)), "fault") == [("MissingResults", 2)]
    assert named(diagnose(job(), measured(2, 0)), "fault") == [("NoGpu", 0, 1)]


def test_a_cold_restart_and_the_preflights_warnings_are_passed_on():
    seen = log(
        "[rankwise] node 1 starts cold: a standby had died",
        "[rankwise] warning: node 0: /dev/shm holds 64 MiB",
        into=measured(3, 1),
    )
    findings = diagnose(job(3, failures=[CRASH.model_copy(update={"warm": False})]), seen)
    assert [(finding.severity, finding.message) for finding in findings] == [
        ("warning", "node 0: /dev/shm holds 64 MiB"),
        ("warning", "the restart was cold: a standby had died"),
    ]


@pytest.mark.parametrize(
    ("cause", "message", "hint", "remedy"),
    [
        ("Exception", "No module named 'torch'", "install the module", "has no PyTorch"),
        ("Exception", "PyTorch 2.9.0+cpu was built without CUDA or NCCL", None, "a CUDA build"),
        ("Exception", "The NVIDIA driver on your system is too old", None, "update the machine's"),
        ("Exception", "NCCL error: unhandled system error", None, "NetworkPolicy"),
        ("Exception", "shared memory segment", "/dev/shm is full", "/dev/shm is full"),
        ("GpuFault", "was granted 8 GPUs, but nvidia-smi finds 7", None, "kubectl cordon"),
        ("Hang", "made no progress", None, "NetworkPolicy"),
        ("GpuOutOfMemory", "CUDA out of memory", "use a smaller batch", "--buffer-mib"),
    ],
)
def test_a_failed_job_gets_its_verdict_and_a_remedy(cause, message, hint, remedy):
    failure = Failure(
        attempt=1, cause=cause, message=message, hint=hint, node_index=1, node_name="b"
    )
    seen = log("[rank 1] NCCL WARN no route", "[rank 0] NCCL WARN no route")
    [finding] = diagnose(job(phase="Failed", failures=[CRASH, failure]), seen)
    assert (finding.severity, finding.reason, finding.machines) == ("fault", cause, ("b",))
    assert f"node 1 (b): {message}" in finding.message
    assert remedy in finding.remedy
    assert finding.output == "[rank 1] NCCL WARN no route"


@pytest.mark.parametrize(
    ("phase", "message", "is_stalled", "reason", "remedy"),
    [
        ("Pending", "", False, "NoOperator", "doctor --cluster"),
        ("Pending", "node 0: ErrImagePull", False, "TimedOut", "check the image's name"),
        ("Running", "all ranks wait for each other", True, "TimedOut", "NetworkPolicy"),
        ("Failed", "stopped after activeDeadlineSeconds", False, "Failed", "run again"),
    ],
)
def test_a_job_that_did_not_finish_is_a_fault(phase, message, is_stalled, reason, remedy):
    stalled = Condition(type="Stalled", status=str(is_stalled))
    [finding] = diagnose(
        job(phase=phase, failures=[], message=message, conditions=[stalled]), log()
    )
    assert (finding.severity, finding.reason) == ("fault", reason)
    assert message in finding.message
    assert remedy in finding.remedy


def test_damaged_records_are_skipped():
    damaged = ('matmul {"rank": 0', 'matmul {"rank": "0"}', "newer {}", "matmul []")
    assert log(*(f"[rank 0] {records.PREFIX}{text}" for text in damaged)) == Observations()


def test_the_report_shows_the_figures_and_keeps_the_jobs_text_as_text(capsys):
    hostile = "[bold]\x1b]0;title\x07\x1b[2Jgpu"
    seen = measured(3, 4, between=slow(2), machine=lambda node: f"{hostile}-{node}")
    result = report.Report(job(3, 4), seen, diagnose(job(3, 4), seen))
    terminal.show(report.view(result))
    text = capsys.readouterr().out
    assert "\x1b" not in text
    assert "11    2     [bold]gpu-2  700 TFLOPS bfloat16  cuda:3 H100, GPU-11" in text
    assert "fault: node 2 ([bold]gpu-2) reaches at most 235 GB/s" in text
    assert "2.50 s from a crash to the next step, warm" in text
    data = json.loads(json.dumps(result.data()))
    assert (data["healthy"], data["findings"][0]["nodes"]) == (False, [2])
    assert len(data["busBandwidth"]["betweenGpus"]) == 18


def test_measuring_starts_once_every_node_has_its_standbys_or_will_get_none(capsys):
    dialled = []

    def connect(_job, port):
        dialled.append(port)
        raise ConnectionRefusedError

    running = job(phase="Running", failures=[])
    tracker = Tracker(running, 600, connect)
    for line, expected in (
        (f"[rank 0] {records.as_line(records.Waiting(1234))}", []),
        ("[rankwise] node 0 is ready for a warm restart", []),
        ("[rankwise] node 1 has no standbys: memory is short", [1234]),
        ("[rank 0] anything more", [1234]),
    ):
        tracker.seen.read(line)
        tracker.on_status(running)
        assert dialled == expected
    assert "cannot reach rank 0" in capsys.readouterr().err


def test_it_gives_up_at_the_first_failure_that_was_not_staged():
    tracker = Tracker(job(), 600, connect=None)
    tracker.on_status(job(phase="Restarting"))
    with pytest.raises(GiveUp):
        tracker.on_status(job(phase="Restarting", failures=[Failure(attempt=0, cause="Hang")]))
