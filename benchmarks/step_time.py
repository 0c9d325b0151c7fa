"""Step time with the probe on, beside torchrun. The two take turns, in ABBA order."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

from rankwise.probe.sampler import Sampler
from rankwise.probe.steps import STEPS
from rankwise.protocol import codec
from rankwise.protocol.samples import SAMPLE_SECONDS

SCRIPT = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [it for _ in range(4) for it in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(256, 256)
for step in range(-50, 500):
    if step == 0:
        start = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
if dist.get_rank() == 0:
    print(f"milliseconds {(time.perf_counter() - start) / 500 * 1000}")
dist.barrier()
os._exit(0)  # Gloo's threads now and then abort an interpreter that is ending
"""
LAUNCHERS = ("torchrun", "rankwise-worker")
PAIRS = int(sys.argv[1]) if sys.argv[1:] else 14


def step_time(launcher: str, script: Path) -> float:
    command = [launcher, "--standalone", "--nproc-per-node=2", str(script)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(re.findall(r"milliseconds (\S+)", output)[0])


def own_cost(step_seconds: float) -> float:
    """The probe's share of a step, from its CPU time: whole runs are too noisy to show 1%."""

    def seconds(work: Callable[[], object]) -> float:
        return min(timeit.repeat(work, timer=time.thread_time, number=200, repeat=20)) / 200

    optimizer, sampler = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]), Sampler("/")
    bare = seconds(optimizer.step)
    STEPS.hook_into(sys.modules["torch.optim.optimizer"])
    hook, sample = seconds(optimizer.step) - bare, seconds(lambda: codec.dumps(sampler.sample(0)))
    print(f"the step hook: {hook * 1e6:.1f} us; a sample: {sample * 1e6:.0f} us")
    return hook / step_seconds + sample / SAMPLE_SECONDS


def main() -> None:
    times: dict[str, list[float]] = {launcher: [] for launcher in LAUNCHERS}
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        for pair in range(PAIRS):
            for launcher in LAUNCHERS[:: -1 if pair % 2 else 1]:
                times[launcher].append(step_time(launcher, script))
    for launcher, runs in times.items():
        print(f"{launcher}: {statistics.median(runs):.2f} ms ({min(runs):.2f} to {max(runs):.2f})")
    ratios = [ours / theirs for theirs, ours in zip(*times.values(), strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"ratio: {statistics.mean(ratios):.3f}, standard error {error:.3f}")
    print(f"own cost: {own_cost(statistics.median(times['torchrun']) / 1000):.2%} of a step")


if __name__ == "__main__":
    main()
