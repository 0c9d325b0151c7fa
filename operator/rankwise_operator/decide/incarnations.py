"""How many pods each index has had. A deleted pod leaves no trace, so status remembers."""

import itertools
from collections.abc import Iterable

from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide.pods import Pod, current


def count(job: TrainingJob, pods: Iterable[Pod]) -> list[int]:
    """For each index, how many pods it has had, which is also its next pod's incarnation.

    The list never gets shorter, so that a job that is scaled up again reuses no name.
    """
    counts = _decode(job.status.incarnations)
    counts += [0] * (job.spec.pods - len(counts))
    for pod in pods:
        counts += [0] * (pod.node + 1 - len(counts))
        counts[pod.node] = max(counts[pod.node], pod.incarnation + 1)
    return counts


def encode(counts: Iterable[int]) -> str:
    """Run-length encodes the counts for `status.incarnations`: [1, 1, 1, 2] is `1x3,2x1`."""
    return ",".join(f"{value}x{len(list(run))}" for value, run in itertools.groupby(counts))


def retired(job: TrainingJob) -> set[int]:
    """The surplus indices whose last pod is known to have no process left."""
    return {index for index, flag in enumerate(_decode(job.status.placed.retired)) if flag}


def encode_retired(job: TrainingJob, pods: Iterable[Pod]) -> str | None:
    """The next value of `status.placement.retired`."""
    ended = {index for index, pod in current(pods).items() if pod.has_exited or not pod.has_logs}
    surplus = {index for index in retired(job) | ended if index >= job.spec.pods}
    return encode(int(index in surplus) for index in range(max(surplus) + 1)) if surplus else None


def _decode(text: str | None) -> list[int]:
    runs = (run.split("x") for run in text.split(",")) if text else ()
    return [int(value) for value, length in runs for _ in range(int(length))]
