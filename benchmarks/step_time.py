"""Step time with the probe and standbys on, beside torchrun. They take turns."""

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
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [layer for _ in range(4) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(256, 256)
def step():
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
may_start = torch.zeros(1)
while not may_start:
    step(), time.sleep(0.1)
    dist.broadcast(may_start.fill_(os.path.exists(sys.argv[1])), 0)
for number in range(-50, 500):
    if number == 0:
        start = time.perf_counter()
    step()
if dist.get_rank() == 0:
    print(f"milliseconds {(time.perf_counter() - start) / 500 * 1000}")
dist.barrier()
os._exit(0)  # Gloo's threads now and then abort an interpreter that is ending
"""
# The launcher, and what it has to have said before the clock starts.
CASES = {
    "torchrun": ("torchrun", None),
    "Rankwise": ("rankwise-worker", "is ready for a warm restart"),
    "Rankwise, while standbys load": ("rankwise-worker", None),
}
ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 8


def step_time(launcher: str, awaited: str | None) -> float:
    with tempfile.TemporaryDirectory() as folder:
        script, start = Path(folder, "train.py"), Path(folder, "start")
        script.write_text(SCRIPT)
        command = [launcher, "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([*command, script, start], text=True, **pipes) as process:
            if awaited:
                next(line for line in process.stdout if awaited in line)
            start.touch()
            return float(re.findall(r"milliseconds (\S+)", process.stdout.read())[0])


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
    times: dict[str, list[float]] = {case: [] for case in CASES}
    for number in range(ROUNDS):
        for case in list(CASES)[:: -1 if number % 2 else 1]:
            times[case].append(step_time(*CASES[case]))
    for case, runs in times.items():
        ratios = [ours / theirs for ours, theirs in zip(runs, times["torchrun"], strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        spread = f"{statistics.median(runs):.2f} ms ({min(runs):.2f} to {max(runs):.2f})"
        print(f"{case}: {spread}; ratio {statistics.mean(ratios):.3f}, standard error {error:.3f}")
    print(f"own cost: {own_cost(statistics.median(times['torchrun']) / 1000):.2%} of a step")


if __name__ == "__main__":
    main()
