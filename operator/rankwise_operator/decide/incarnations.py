"""How many pods each index has had. A deleted pod leaves no trace, so status remembers."""

import itertools
from collections.abc import Iterable

from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.pods import Pod


def count(job: TrainingJob, pods: Iterable[Pod]) -> list[int]:
    """For each index, how many pods it has had, which is also its next pod's incarnation.

    The list never gets shorter, so that a job that is scaled up again reuses no name.
    """
    runs = (run.split("x") for run in (job.status.incarnations or "0x0").split(","))
    counts = [int(value) for value, length in runs for _ in range(int(length))]
    counts += [0] * (job.spec.pods - len(counts))
    for pod in pods:
        counts += [0] * (pod.node + 1 - len(counts))
        counts[pod.node] = max(counts[pod.node], pod.incarnation + 1)
    return counts


def encode(counts: Iterable[int]) -> str:
    """Run-length encodes the counts for `status.incarnations`: [1, 1, 1, 2] is `1x3,2x1`."""
    return ",".join(f"{value}x{len(list(run))}" for value, run in itertools.groupby(counts))
