"""How long the preflight takes apart from nvidia-smi, beside starting an empty interpreter."""

import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable

from rankwise.agent.setup.environment import tuning
from rankwise.agent.setup.preflight import Inspection
from rankwise.machine.gpus import parse_inventory
from rankwise.machine.limits import read_limits
from rankwise.protocol.identity import NodePosition

LISTING = "\n".join(f"{index}, GPU-{index}, H100, 570.86.15, 0, Disabled" for index in range(8))
ADDRESS = "192.0.2.1"  # no interface holds it, so all of them are searched


def preflight() -> None:
    inspection = Inspection(parse_inventory(LISTING), read_limits(), os.environ)
    inspection.findings(ranks=8, granted=8)
    inspection.hardware()
    tuning(NodePosition(0, 2, 8), inspection, ADDRESS)


def empty_interpreter() -> None:
    subprocess.run([sys.executable, "-I", "-S", "-c", ""], check=True)


def milliseconds(work: Callable[[], None]) -> list[float]:
    return [1000 * seconds for seconds in timeit.repeat(work, number=1, repeat=50)]


if __name__ == "__main__":
    ours, baseline = milliseconds(preflight), milliseconds(empty_interpreter)
    for name, times in (("preflight", ours), ("empty interpreter", baseline)):
        print(f"{name}: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})")
    print(f"ratio: {statistics.median(ours) / statistics.median(baseline):.2f}")
