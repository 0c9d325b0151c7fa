"""Keeps a pod away from some machines, on top of the affinity that it has already."""

from dataclasses import dataclass

from rankwise_operator.api.base import Manifest


@dataclass(frozen=True)
class Avoidance:
    shunned: tuple[str, ...] = ()  # unless no other machine has room
    barred: tuple[str, ...] = ()  # in any case


def avoid(spec: Manifest, avoidance: Avoidance) -> None:
    if not avoidance.shunned or spec.get("nodeName"):
        return
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).extend(
        {"weight": 100, "preference": {"matchFields": [_other_than(machine)]}}
        for machine in avoidance.shunned
    )
    if avoidance.barred:
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        # Any one term admits a machine, so each has to exclude it.
        for term in required.setdefault("nodeSelectorTerms", [{}]):
            term.setdefault("matchFields", []).extend(map(_other_than, avoidance.barred))


def _other_than(machine: str) -> Manifest:
    """By name, which the hostname label need not equal. A field takes only one value."""
    return {"key": "metadata.name", "operator": "NotIn", "values": [machine]}
