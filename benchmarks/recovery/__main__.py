"""Starts and recoveries on the test bed. In each round every launcher takes every fault."""

import sys
from collections import defaultdict

from benchmarks.recovery import chart
from benchmarks.recovery.figures import Figures, take
from benchmarks.recovery.launchers import BEST, RANKWISE, TORCHRUNS
from benchmarks.recovery.trial import Trial, trial
from tests.support.cluster import Cluster
from tests.support.jobs import ROOT

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 5
START, KILL = "Apply to first step", "Killed rank"
CASES = {
    KILL: (["ddp.py"], Trial.kill_a_rank, [RANKWISE, *TORCHRUNS]),
    "Killed rank, stubborn survivors": (["ddp.py", "--stubborn"], Trial.kill_a_rank, [RANKWISE]),
    "Killed rank, Hugging Face Trainer": (["trainer.py"], Trial.kill_a_rank, [RANKWISE, BEST]),
    "Deleted pod": (["ddp.py"], Trial.delete_a_pod, [RANKWISE, BEST]),
}


def measure(cluster: Cluster) -> Figures:
    figures: Figures = defaultdict(lambda: defaultdict(list))
    for number in range(ROUNDS):
        for case, (words, fault, launchers) in CASES.items():
            for launcher in launchers[:: -1 if number % 2 else 1]:
                with trial(cluster, launcher, words) as job:
                    is_compared = launcher in (RANKWISE, BEST) and words == ["ddp.py"]
                    found: dict[str, float | None] = (
                        {START: job.start_seconds} if is_compared else {}
                    )
                    if case == KILL and is_compared:
                        found |= job.footprint()
                    if case == KILL and launcher == RANKWISE:
                        found["First step to standbys"] = job.ready_seconds
                    found[case] = fault(job)
                print(f"round {number + 1}, {launcher}: {found}", flush=True)
                for name, value in found.items():
                    figures[name][launcher].append(value)
    return figures


def main() -> None:
    figures = take(measure)
    compared = {
        name: {
            launcher: [run for run in figures[name][launcher] if run]
            for launcher in (RANKWISE, BEST)
        }
        for name in (*CASES, START)
        if BEST in figures[name]
    }
    chart.draw(compared, ROOT / "docs" / "recovery.svg")


if __name__ == "__main__":
    main()
