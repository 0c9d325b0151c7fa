"""From a fault to the next step on NCCL, on the GPU stand-in. The cases take turns."""

import contextlib
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support import ddp, jobs
from tests.support.gpus import NEWEST_TORCH, StandIn
from tests.support.local import LocalRuns
from tests.support.warm import READY

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 5
BASELINE = "Killed rank, no SIGTERM handler"
RAISE_ON_SIGNAL = """
def fail(*_):
    raise ValueError("bad batch")
signal.signal(signal.SIGUSR1, fail)
try:{script}finally:
    dist.destroy_process_group()
"""
# The script, and the signal that rank 3 gets.
CASES = {
    BASELINE: (ddp.SCRIPT, signal.SIGKILL),
    "Killed rank, SIGTERM handlers": (ddp.HANDLER + ddp.SCRIPT, signal.SIGKILL),
    "Exception, then a clean-up that blocks": (
        RAISE_ON_SIGNAL.format(
            script=ddp.SCRIPT.removesuffix("    dist.destroy_process_group()\n")
        ),
        signal.SIGUSR1,
    ),
}


def recovery_seconds(source: str, number: int) -> float:
    """The time from sending rank 3 this signal until every rank has taken a step again."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(LocalRuns(Path(folder))) as runs,
    ):
        gpus = StandIn(NEWEST_TORCH, Path(folder))
        run = runs.start(jobs.script(source, nodes=2, gpusPerNode=2), **gpus.env).logs(READY, 2)
        pid, signalled_at = ddp.first_steps(run.output, attempt=0)[3][0], time.time()
        os.kill(pid, number)
        [failure] = run.finish().status["failures"]
        assert (failure["rank"], failure["warm"]) == (3, True), failure
        assert re.search("SIGKILL|bad batch", failure["message"]), failure
        return (
            max(when for _, when in ddp.first_steps(run.output, attempt=1).values()) - signalled_at
        )


def main() -> None:
    figures: dict[str, list[float]] = {name: [] for name in CASES}
    for _ in range(ROUNDS):
        for name, case in CASES.items():
            figures[name].append(recovery_seconds(*case))
    baseline = statistics.median(figures[BASELINE])
    for name, runs in figures.items():
        median = statistics.median(runs)
        spread = f"{min(runs):.2f} to {max(runs):.2f}"
        print(f"{name}: {median:.2f} s ({spread}), {median / baseline:.1f} times the first")


if __name__ == "__main__":
    main()
