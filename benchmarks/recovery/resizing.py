"""Spares and changes of size on the test bed. In each round every launcher takes every fault."""

import functools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.recovery.figures import Figures, take
from benchmarks.recovery.launchers import BEST, ELASTIC_TORCHRUNS, RANKWISE
from benchmarks.recovery.trial import RANKS, Trial, trial
from rankwise.protocol.timing import fence_seconds
from tests.support import disruptions
from tests.support.cluster import Cluster
from tests.support.elastic_cluster import MAIN, OTHER

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 3
SWAP, SHRINK, GROW = "Deleted pod, with a spare", "Deleted pod, with no room", "Pause to grow"
WARM = "Warm restart"
Found = dict[str, float | None]


@dataclass(frozen=True)
class Case:
    launcher: str
    measure: Callable[[Cluster, Trial], Found]
    spec: dict[str, Any] = field(default_factory=dict)
    machines: tuple[str, ...] = ()  # of each pod, where that matters


def swap(_: Cluster, job: Trial, node: int) -> Found:
    return {f"{SWAP}, node {node}": job.delete_a_pod(node)}


def restart(_: Cluster, job: Trial) -> Found:
    return {WARM: job.kill_a_rank()}


def shrink_and_grow(cluster: Cluster, job: Trial) -> Found:
    with disruptions.cordoned(cluster, MAIN), disruptions.cordoned(cluster, OTHER):
        found = {SHRINK: job.delete_a_pod(ranks=RANKS // 2)}
    return found | {GROW: job.pause_to_grow()} if job.launcher == RANKWISE else found


def lose_machine(cluster: Cluster, job: Trial, name: str) -> Found:
    with disruptions.unplugged(cluster, OTHER):
        return {name: job.recovery(time.time())}


def dead_machine(node: int, lease: int, grace: int) -> Case:
    name = f"Dead machine, node {node}, where safety needs {fence_seconds(grace, lease):g} s"
    spec = {"spareNodes": 1, "leaseSeconds": lease, "failurePolicy": {"stopGraceSeconds": grace}}
    machines = tuple(OTHER if index == node else MAIN for index in range(3))
    return Case(RANKWISE, functools.partial(lose_machine, name=name), spec, machines)


CASES = [
    *(Case(RANKWISE, functools.partial(swap, node=node), {"spareNodes": 1}) for node in (0, 1)),
    Case(BEST, functools.partial(swap, node=1)),
    Case(RANKWISE, restart),
    Case(RANKWISE, shrink_and_grow, {"minNodes": 1}),
    *(Case(launcher, shrink_and_grow) for launcher in ELASTIC_TORCHRUNS),
    dead_machine(0, lease=15, grace=5),
    dead_machine(1, lease=15, grace=5),
    dead_machine(0, lease=5, grace=0),
]


def measure(cluster: Cluster) -> Figures:
    figures: Figures = defaultdict(lambda: defaultdict(list))
    for number in range(ROUNDS):
        for case in CASES[:: -1 if number % 2 else 1]:
            if case.machines:
                disruptions.move_operator_off(cluster, OTHER)
            with trial(cluster, case.launcher, ["ddp.py"], case.spec, case.machines) as job:
                found = case.measure(cluster, job)
            print(f"round {number + 1}, {case.launcher}: {found}", flush=True)
            for name, value in found.items():
                figures[name][case.launcher].append(value)
    return figures


def main() -> None:
    figures = take(measure)

    def median(name: str, launcher: str) -> float:
        return statistics.median(run or float("inf") for run in figures[name][launcher])

    deleted, elastic = f"{SWAP}, node 1", min(median(SHRINK, one) for one in ELASTIC_TORCHRUNS)
    print(f"{SWAP}: {median(deleted, BEST) / median(deleted, RANKWISE):.1f} times faster")
    print(f"{SHRINK}: {elastic / median(SHRINK, RANKWISE):.1f} times faster")
    print(f"{GROW}: {median(GROW, RANKWISE) / median(WARM, RANKWISE):.2f} times a warm restart")


if __name__ == "__main__":
    main()
