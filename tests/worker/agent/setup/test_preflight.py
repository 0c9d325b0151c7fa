"""The preflight and what it reads, with a stand-in for nvidia-smi."""

import pytest

from rankwise.agent.setup.environment import tuning
from rankwise.agent.setup.preflight import GIB, Inspection
from rankwise.machine import limits, nccl
from rankwise.machine.gpus import Gpu, Inventory, take_inventory, visible
from rankwise.machine.limits import Limits, read_limits
from rankwise.machine.network import socket_settings
from rankwise.protocol.identity import NodePosition
from tests.support import nvidia
from tests.support.nvidia import H100, LOST, machine

FOUR = [Gpu(index, f"GPU-{name}", H100, "570") for index, name in enumerate(["aa", "ab", "c", "d"])]


@pytest.mark.parametrize(
    ("chosen", "indices"),
    [
        ("", []),
        ("3, 1", [3, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0,7,1", [0]),
        ("1,1", []),
        ("GPU-d,GPU-ab", [3, 1]),
        ("GPU-a", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(chosen, indices):
    assert [gpu.index for gpu in visible(FOUR, {"CUDA_VISIBLE_DEVICES": chosen})] == indices


TWO = machine([H100] * 2)
# Each case has the machine, its variables, its ranks and its granted GPUs, and then the expected
# cause and a part of the message.
STOPS = {
    "3 ranks on 2 GPUs": (TWO, {}, 3, 0, "Setup", "sees 2 GPUs but the job starts 3 ranks"),
    "hidden GPUs": (TWO, {"CUDA_VISIBLE_DEVICES": "1"}, 2, 2, "Setup", "sees 1 GPU but"),
    "the machine's numbers": (TWO, {"CUDA_VISIBLE_DEVICES": "6,7"}, 2, 2, "Setup", "from 0"),
    "a missing GPU": (TWO, {}, 4, 4, "GpuFault", "granted 4 GPUs, but nvidia-smi finds 2"),
    "off the bus": (machine([H100], error_text=LOST), {}, 2, 2, "GpuFault", LOST),
    "none": (machine([], error_text="No devices were found"), {}, 1, 1, "GpuFault", "finds 0"),
}
GOES_ON = {
    "healthy": (TWO, {}, 2, 2, ""),
    "one rank for all": (TWO, {}, 1, 2, ""),
    "on CPU by choice": (TWO, {"CUDA_VISIBLE_DEVICES": ""}, 8, 2, ""),
    "time slices": (TWO, {"NVIDIA_VISIBLE_DEVICES": "GPU-0a0b,GPU-1a1b"}, 1, 4, ""),
    "time slices by index": (TWO, {"NVIDIA_VISIBLE_DEVICES": "0,0,1"}, 1, 3, ""),
    "perhaps time slices": (TWO, {"NVIDIA_VISIBLE_DEVICES": "void"}, 1, 4, "time slices"),
    "GPUs without a rank": (machine([H100] * 4), {}, 2, 4, "sees 4 GPUs but starts 2 ranks"),
    "MIG": (machine([H100], mig="Enabled"), {}, 4, 4, ""),
    "memory errors": (machine([H100], errors=3), {}, 1, 1, "3 uncorrected memory errors"),
    "its own trouble": (machine([], error_text="Failed to initialize NVML"), {}, 2, 2, "NVML"),
}


def findings(folder, stand_in, env, ranks, granted):
    env = {"PATH": nvidia.install(folder, stand_in), **env}
    return Inspection(take_inventory(env), Limits(), env).findings(ranks, granted)


@pytest.mark.parametrize("case", STOPS.values(), ids=STOPS)
def test_a_problem_that_is_certain_stops_the_node(tmp_path, case):
    *given, cause, words = case
    found = findings(tmp_path, *given)[0]
    assert (found.cause, words in found.message) == (cause, True)


@pytest.mark.parametrize("case", GOES_ON.values(), ids=GOES_ON)
def test_a_doubtful_problem_is_at_most_a_warning(tmp_path, case):
    *given, words = case
    found = [(finding.cause, words in finding.message) for finding in findings(tmp_path, *given)]
    assert found == ([(None, True)] if words else [])


def test_an_nvidia_smi_that_hangs_is_only_a_warning(tmp_path):
    env = {"PATH": nvidia.install(tmp_path, machine([H100], hangs=True))}
    [found] = Inspection(take_inventory(env, timeout=0.1), Limits(), env).findings(8, 8)
    assert (found.cause, "no answer within 0.1 s" in found.message) == (None, True)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (Limits(shared_memory=64 << 20), ["/dev/shm holds 64 MiB"]),
        (Limits(locked_memory=65536, has_rdma=True), ["may lock only 64 KiB"]),
        (Limits(shared_memory=GIB, locked_memory=65536), []),
        (Limits(has_rdma=True), []),
    ],
)
def test_tight_limits_are_warnings(given, words):
    found = Inspection(Inventory(), given, {}).findings(1, 0)
    assert all(
        not finding.cause and text in finding.message
        for finding, text in zip(found, words, strict=True)
    )


V1 = {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup", "files", "procs", "threads"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 2, "2"),
        ("0::/", {"cpu.max": "400000 100000"}, 1, "4"),
        ("0::/", {"cpu.max": "50000 100000"}, 2, "1"),
        ("0::/pod/c", {"pod/cpu.max": "600000 100000", "pod/c/cpu.max": "max 100000"}, 2, "3"),
        ("3:cpu,cpuacct:/kubepods/pod\n0::/", V1, 2, "2"),
        ("3:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 2, "1"),
        ("0::/", {"cpu.max": "max 100000"}, 1, None),
    ],
)
def test_threads_on_a_96_core_machine_come_from_the_cpu_limit(
    tmp_path, monkeypatch, cgroup, files, procs, threads
):
    monkeypatch.setattr(limits.os, "sched_getaffinity", lambda _: range(96))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    inspection = Inspection(Inventory(), read_limits(tmp_path), {})
    assert tuning(NodePosition(0, 1, procs), inspection, None).get("OMP_NUM_THREADS") == threads


def test_a_setting_in_nccls_own_file_is_never_hidden(tmp_path):
    (tmp_path / "nccl.conf").write_bytes(b"NCCL_SOCKET_IFNAME=ib0\r\nNCCL_IB_DISABLE=0\r\n")
    env = {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}
    assert socket_settings("127.0.0.1", env) == {"GLOO_SOCKET_IFNAME": "lo"}
    assert nccl.without_peer_to_peer(env) == {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "0"}
