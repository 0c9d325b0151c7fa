"""Keeps a pod away from some machines, on top of the affinity that it has already."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankwise_operator.api.base import Manifest


@dataclass(frozen=True)
class Avoidance:
    """The machines that a pod keeps away from. Pods carry it as JSON in an annotation."""

    avoided: tuple[str, ...] = ()  # used only if no other machine has room
    excluded: tuple[str, ...] = ()  # the pod stays pending rather than run on these

    JSON_KEYS = {"avoided": "shunned", "excluded": "barred"}


def avoid(spec: Manifest, avoidance: Avoidance) -> None:
    """Adds node affinity to a pod's spec, in place, unless the spec names its machine."""
    if not avoidance.avoided or spec.get("nodeName"):
        return
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).extend(
        {"weight": 100, "preference": {"matchFields": [_other_than(machine)]}}
        for machine in avoidance.avoided
    )
    exclude(spec, avoidance.excluded)


def exclude(spec: Manifest, machines: Sequence[str]) -> None:
    """Rules these machines out for a pod's spec, in place."""
    if machines:
        affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        # Any one term admits a machine, so each term has to rule out the excluded ones.
        for term in required.setdefault("nodeSelectorTerms", [{}]):
            term.setdefault("matchFields", []).extend(map(_other_than, machines))


def _other_than(machine: str) -> Manifest:
    """Excludes one machine, since `matchFields` takes only one value in each entry.

    It goes by the machine's name, which the hostname label need not equal.
    """
    return {"key": "metadata.name", "operator": "NotIn", "values": [machine]}
