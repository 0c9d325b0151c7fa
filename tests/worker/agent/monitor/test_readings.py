"""Readings of GPUs and of CPU throttling, with the GPU stand-in's nvidia-smi."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rankwise.agent.monitor import readings
from rankwise.agent.monitor.gpu_readings import parse_gpus, read_gpus
from rankwise.agent.setup.preflight import inspect
from rankwise.machine.gpus import Gpu
from rankwise.machine.throttling import CpuThrottling
from rankwise.protocol.readings import GpuReading
from tests.support.waiting import until

STAND_IN = Path(__file__).parents[3] / "gpusim" / "bin"
GPUS = [Gpu(0, "GPU-a", "A100", "580"), Gpu(1, "GPU-b", "A100", "580")]


@pytest.mark.parametrize(
    ("clock", "reasons", "is_throttled", "is_hot"),
    [
        (1410, "0x0000000000000000", False, False),
        (210, "0x0000000000000001", False, False),  # idle
        (1200, "0x0000000000000004", False, False),  # at its power limit, as busy GPUs are
        (600, "0x0000000000000004", True, False),
        (350, "0x0000000000000088", True, False),
        (1100, "0x0000000000000020", False, True),
        (350, "0x0000000000000048", False, True),
        (600, "[Not Supported]", False, False),
    ],
)
def test_only_a_clock_that_is_held_well_down_is_throttling(clock, reasons, is_throttled, is_hot):
    (gpu,) = parse_gpus(f"GPU-a, 97, 1024, 2048, 61, {clock}, 1410, {reasons}", GPUS[:1])
    assert gpu == GpuReading(0.97, 2**30, 2**31, 61, is_throttled, is_hot)


def test_what_nvidia_smi_does_not_give_is_unknown():
    output = (
        "Unable to determine the device handle for GPU0000:0B:00.0: Unknown Error\n"
        "GPU-b, [N/A], [Insufficient Permissions], [N/A], 40, [N/A], [N/A], [N/A]\n"
    )
    assert parse_gpus(output, GPUS) == (GpuReading(), GpuReading(celsius=40))
    assert parse_gpus('Field "clocks.sm" is not a valid field to query.', GPUS) == ()
    assert read_gpus(GPUS, {"PATH": "/nowhere"}) == ()


def test_an_nvidia_smi_that_hangs_is_killed_and_gets_no_company(tmp_path):
    starts = tmp_path / "starts"
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho $$ >> "$STARTS"\nexec sleep 600\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STARTS": str(starts)}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(read_gpus, GPUS, env, 2)
        until(lambda: starts.exists() and starts.read_text())
        assert read_gpus(GPUS, env) == first.result() == ()
    (pid,) = starts.read_text().split()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


@pytest.mark.parametrize(
    ("line", "mount"), [("0::/pod/own", ""), ("3:cpu,cpuacct:/pod/own", "cpu")]
)
def test_cpu_throttling_is_the_latest_share_under_the_tightest_limit(tmp_path, line, mount):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line)
    pod = tmp_path / "sys/fs/cgroup" / mount / "pod"
    (pod / "own").mkdir(parents=True)
    (pod / "own/cpu.stat").write_text("usage_usec 5\n")
    (pod / "cpu.stat").write_text("nr_periods 1000\nnr_throttled 10\n")
    throttling = CpuThrottling(tmp_path)
    (pod / "cpu.stat").write_text("nr_periods 1050\nnr_throttled 50\n")
    assert (throttling.share(), throttling.share()) == (0.8, 0.0)


def test_the_meter_follows_the_gpus_that_ranks_see(tmp_path, monkeypatch):
    monkeypatch.setattr(readings, "START_SECONDS", 0)
    path = os.pathsep.join([str(STAND_IN), str(Path(sys.executable).parent), os.defpath])
    inspection = inspect(
        {"PATH": path, "GPUSIM_STATE": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3,1,0"}
    )
    (tmp_path / "clock-3").write_text("hot")
    (tmp_path / "clock-1").write_text("capped")

    async def first_gpus():
        meter = readings.Meter(inspection)
        assert meter.latest is None
        await asyncio.to_thread(until, lambda: meter.latest and meter.latest.gpus)
        meter.close()
        return meter.latest.gpus

    hot, capped, healthy = asyncio.run(first_gpus())
    assert (hot.is_hot, capped.is_throttled) == (True, True)
    assert healthy == GpuReading(0.97, 30 * 2**30, 40 * 2**30, 61)
