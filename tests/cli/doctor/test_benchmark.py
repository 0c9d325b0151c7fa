"""The parts of the test job's program that need no PyTorch, and the job that ships it."""

import ast
import itertools
import sys

import pytest

from rankwise_cli.doctor import job as test_job
from rankwise_cli.doctor.benchmark import network, pairs
from rankwise_cli.doctor.benchmark.records import WORLD, AllReduce
from rankwise_cli.manifests.flags import Flags


@pytest.mark.parametrize("members", range(1, 17))
def test_all_of_a_nodes_gpus_meet_exactly_once(members):
    met = itertools.chain(*pairs.rounds(members, pairs.GPU_ROUNDS))
    assert sorted(met) == list(itertools.combinations(range(members), 2))


@pytest.mark.parametrize("members", [3, 4, 5, 8, 301, 4096])
def test_three_rounds_give_every_node_two_partners_or_more(members):
    rounds = pairs.rounds(members, pairs.NODE_ROUNDS)
    partners = {node: set() for node in range(members)}
    for one_round in rounds:
        assert len(set(itertools.chain(*one_round))) == 2 * len(one_round)
        for first, second in one_round:
            partners[first].add(second)
            partners[second].add(first)
    assert len(rounds) == 3
    assert min(map(len, partners.values())) >= 2


@pytest.mark.parametrize(("ranks", "expected"), [(2, 100), (8, 175), (16, 187.5)])
def test_bus_bandwidth_is_that_of_nccl_tests(ranks, expected):
    assert AllReduce(WORLD, (), ranks, 10**9, 0.01).bus_bandwidth == pytest.approx(expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read", ["P2P"]),
        ("Channel 00/0 : 0[0] -> 1[1] via P2P/direct pointer", ["P2P"]),
        ("Channel 00/0 : 3[3] -> 4[0] via P2P/MNNVL", ["P2P/MNNVL"]),
        ("Channel 00 : 0[0] -> 1[1] via SHM/direct/direct", ["SHM"]),
        ("Channel 00 : 0[0] -> 1[1] via SHM/direct", ["SHM"]),
        ("Channel 01/0 : 1[1] -> 2[0] [send] via NET/Socket/0", ["NET/Socket"]),
        ("Channel 01/0 : 1[1] -> 8[0] [receive] via NET/IB/3/GDRDMA/Shared", ["NET/IB/GDRDMA"]),
        ("Channel 01/0 : 1[1] -> 8[0] [send] via NET/IB/3(7)/GDRDMA(PCI)", ["NET/IB/GDRDMA"]),
        ("Channel 01/0 : 1[1] -> 8[0] [send] via NET/AWS Libfabric/0", ["NET/AWS Libfabric"]),
        ("CollNet 00/0 : 0 [send] via COLLNET/SHARP/0/GDRDMA", ["COLLNET/SHARP/GDRDMA"]),
        # NCCL names a network even in a job of one node, which never uses it.
        ("Using network Socket", []),
        ("NET/Socket : Using [0]eth0:10.0.0.2<0>", []),
    ],
)
def test_transports_come_from_the_connections_that_nccl_logs(line, expected):
    assert list(network.transports(f"gpu-1:70:95 [0] NCCL INFO {line}\n" * 2)) == expected


def test_rdma_devices_are_found_on_the_machine_and_in_the_pod(tmp_path):
    (tmp_path / "sys/class/infiniband/mlx5_0").mkdir(parents=True)
    found = network.describe(0, "", {"NCCL_IB_DISABLE": "0"}, tmp_path)
    assert (found.machine_rdma, found.pod_has_rdma, found.rdma_disabled_by) == (
        ("mlx5_0",),
        False,
        None,
    )
    (tmp_path / "dev/infiniband/uverbs0").mkdir(parents=True)
    found = network.describe(0, "", {"NCCL_NET": "Socket"}, tmp_path)
    assert (found.pod_has_rdma, found.rdma_disabled_by) == (True, "NCCL_NET=Socket")


def test_only_the_warnings_of_nccls_log_reach_stderr(monkeypatch, capsys):
    env = {}
    monkeypatch.setattr(network.os, "environ", env)
    with network.NcclLog() as log:
        with open(env["NCCL_DEBUG_FILE"], "w") as file:
            file.write(
                "a:1:1 [0] NCCL INFO Using network IB\n\na:1:1 [0] x.cc:9 NCCL WARN no route\n"
            )
        assert "Using network IB" in log.text()
    assert capsys.readouterr().err == "NCCL WARN no route\n"


def test_the_job_takes_the_users_flags_and_expires_by_itself():
    flags = Flags(image="i", nodes=4, gpus=8, profile="efa", queue="a", env=["A=b"], prepare="true")
    spec = test_job.build(flags, None, timeout=600).spec
    assert (spec.image, spec.world_size, spec.profile, spec.prepare) == ("i", 32, "efa", "true")
    assert (spec.scheduling.gang, spec.scheduling.queue, spec.env[0].value) == ("Kueue", "a", "b")
    assert spec.start_deadline_seconds == spec.active_deadline_seconds == 660
    assert spec.ttl_seconds_after_finished == 300


def test_the_program_needs_only_python_3_10_and_pytorch():
    imported = set()
    for source in test_job.build(Flags(), None, 600).spec.files.values():
        for node in ast.walk(ast.parse(source, feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nodes 2", "give --image, or --local"),
        ("--nodes 2 --local --ranks 2", "give --procs"),
        ("--image i --gpus 1 --procs 2", "two ranks cannot share a GPU"),
        ("--image i --gpus 4 --procs 2", "would go untested"),
        ("--image i --memory 64", "write 512Mi or 64Gi"),
        ("--nodes 300 --local", "at most 256"),
        ("--nodes 0 --local", "--nodes"),
        ("--profile efa", "add --nodes or --image"),
        ("-o json", "add --nodes or --image"),
    ],
)
def test_bad_input_exits_with_2(rankwise, flags, words):
    assert words in rankwise("doctor", *flags.split(), code=2).stderr
