"""Reads the pod's GPUs and CPU throttling now and then, while an attempt runs."""

import asyncio
from dataclasses import replace

from rankwise.agent import tasks
from rankwise.agent.monitor.gpu_readings import read_gpus
from rankwise.agent.setup.preflight import Inspection
from rankwise.machine.throttling import CpuThrottling
from rankwise.protocol.readings import Readings

START_SECONDS = 3.0  # nvidia-smi would compete for the driver with ranks that are starting
CPU_SECONDS = 5.0
GPU_SECONDS = 10.0


class Meter:
    """Keeps `latest` up to date in the background, from its creation until `close`.

    `latest` is None until the first reading. It has no GPUs where nvidia-smi is missing or does
    not answer, nor under MIG, where nvidia-smi describes whole GPUs that other pods share.
    """

    def __init__(self, inspection: Inspection) -> None:
        self.latest: Readings | None = None
        self._inspection = inspection
        self._tasks = [tasks.start(self._follow_cpu()), tasks.start(self._follow_gpus())]

    def close(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    async def _follow_cpu(self) -> None:
        await asyncio.sleep(START_SECONDS)
        throttling = CpuThrottling()
        while True:
            await asyncio.sleep(CPU_SECONDS)
            self.latest = replace(self.latest or Readings(), cpu_throttled=throttling.share())

    async def _follow_gpus(self) -> None:
        await asyncio.sleep(START_SECONDS)
        gpus, env = self._inspection.gpus or (), self._inspection.env
        while gpus and self._tasks:  # before Python 3.12, `wait_for` can swallow a cancellation
            try:
                reading = tasks.in_daemon_thread(lambda: read_gpus(gpus, env))
                found = await asyncio.wait_for(reading, GPU_SECONDS)
            except asyncio.TimeoutError:
                found = ()  # so that old values go even if nvidia-smi never returns
            self.latest = replace(self.latest or Readings(), gpus=found)
            await asyncio.sleep(GPU_SECONDS)
