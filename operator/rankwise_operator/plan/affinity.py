"""Keeps a pod away from some machines, on top of the affinity that it has already."""

from dataclasses import dataclass

from rankwise_operator.api.base import Manifest


@dataclass(frozen=True)
class Avoidance:
    """The machines that a pod avoids. Pods carry it as JSON, so the field names are fixed."""

    shunned: tuple[str, ...] = ()  # avoided unless no other machine has room
    barred: tuple[str, ...] = ()  # never used


def avoid(spec: Manifest, avoidance: Avoidance) -> None:
    """Adds node affinity to a pod's spec, in place, unless the spec names its machine."""
    if not avoidance.shunned or spec.get("nodeName"):
        return
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).extend(
        {"weight": 100, "preference": {"matchFields": [_other_than(machine)]}}
        for machine in avoidance.shunned
    )
    if avoidance.barred:
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        # Any one term admits a machine, so each term has to exclude the barred ones.
        for term in required.setdefault("nodeSelectorTerms", [{}]):
            term.setdefault("matchFields", []).extend(map(_other_than, avoidance.barred))


def _other_than(machine: str) -> Manifest:
    """Excludes one machine, since `matchFields` takes only one value in each entry.

    It goes by the machine's name, which the hostname label need not equal.
    """
    return {"key": "metadata.name", "operator": "NotIn", "values": [machine]}
