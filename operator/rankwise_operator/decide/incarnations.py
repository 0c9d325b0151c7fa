"""How many pods each node has had. A deleted pod leaves no trace, so status remembers."""

import itertools
from collections.abc import Iterable

from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.pods import Pod


def count(job: TrainingJob, pods: Iterable[Pod]) -> list[int]:
    runs = (run.split("x") for run in (job.status.incarnations or f"0x{job.spec.nodes}").split(","))
    counts = [int(value) for value, length in runs for _ in range(int(length))]
    for pod in pods:
        counts[pod.node] = max(counts[pod.node], pod.incarnation + 1)
    return counts


def encode(counts: Iterable[int]) -> str:
    return ",".join(f"{value}x{len(list(run))}" for value, run in itertools.groupby(counts))
