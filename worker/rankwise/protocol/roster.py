"""Which pods a job is meant to have, and which of them are known not to be running.

Here and in the coordinator, a `pod` is a pod's index in the job: the number in its name. Which
node a pod runs is decided anew for each attempt, in an `Assignment`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rankwise.protocol.verdict import Cause, Verdict

# Keeps a roster small. Of any more vacancies it says only whether their processes have ended.
MAX_VERDICTS = 16
_LOST = Verdict(Cause.DISRUPTED, "was lost along with many other pods", time="")


@dataclass(frozen=True)
class Predecessor:
    """How the previous pod of an index ended, as the operator saw it."""

    verdict: Verdict
    gone: bool  # its processes are known to have ended
    attempt: int | None = None  # the latest attempt that it knew of
    was_silent: bool = False  # neither the operator nor the coordinator had heard it for a lease


@dataclass(frozen=True)
class Vacancy:
    """Says that these indices have no running pod of an incarnation below `incarnation`.

    Such a pod can never be part of the job again. Without a `predecessor` nothing is known to have
    run there, and the pod of this very incarnation has yet to start.
    """

    pods: tuple[int, ...]
    incarnation: int = 0
    predecessor: Predecessor | None = None


@dataclass(frozen=True)
class Roster:
    """The job's size as its spec has it, and what the operator knows of its pods."""

    nodes: int
    min_nodes: int
    spares: int = 0
    indices: int = 0  # how many have ever had a pod, which after scaling down is more than `pods`
    generation: int = 0  # of the spec, so that the newer of two copies can be told
    coordinator: int = 0  # the pod that is to run the coordinator, if no other does
    vacancies: tuple[Vacancy, ...] = ()

    @property
    def all_indices(self) -> range:
        return range(max(self.indices, self.pods))

    @property
    def pods(self) -> int:
        return self.nodes + self.spares

    @property
    def is_elastic(self) -> bool:
        """Whether an attempt can start while some pod is missing."""
        return self.min_nodes < self.pods


def by_pod(vacancies: Iterable[Vacancy]) -> dict[int, Vacancy]:
    return {pod: vacancy for vacancy in vacancies for pod in vacancy.pods}


def grouped(vacancies: Mapping[int, Vacancy]) -> tuple[Vacancy, ...]:
    """The opposite of `by_pod`. Vacancies that say the same share an entry, to save room."""
    pods: dict[tuple[int, Predecessor | None], list[int]] = defaultdict(list)
    verdicts = 0
    for pod, vacancy in sorted(vacancies.items()):
        known = vacancy.predecessor
        if known and known.verdict.node_index is not None:
            verdicts += 1
            known = known if verdicts <= MAX_VERDICTS else Predecessor(_LOST, known.gone)
        pods[vacancy.incarnation, known].append(pod)
    return tuple(Vacancy(tuple(same), *fact) for fact, same in pods.items())
