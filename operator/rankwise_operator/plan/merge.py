"""Kubernetes' strategic merge, for pod templates."""

from typing import Any

from rankwise_operator.api.base import Manifest

# The `patchMergeKey` of each list in a pod. Any other list is replaced whole.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "claims": "name",
    "schedulingGates": "name",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# These are replaced and not merged. Each takes one of several forms, such as `value` or
# `valueFrom`, and a mixture of two would be invalid.
_CHOICES = frozenset(
    {"env", "volumes", "resourceClaims", "readinessProbe", "livenessProbe", "startupProbe"}
)


def merge(base: Manifest, patch: Manifest) -> Manifest:
    """The patch wins, and its nulls delete. Neither argument is changed."""
    result = dict(base)
    for field, value in patch.items():
        if value is None:
            result.pop(field, None)
        else:
            result[field] = _merge_field(field, base.get(field), value)
    return result


def _merge_field(field: str, old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict) and field not in _CHOICES:
        return merge(old, new)
    if field in _MERGE_KEYS and _are_entries(old) and _are_entries(new):
        return _merge_entries(field, old, new)
    return new


def _are_entries(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) for entry in value)


def _merge_entries(field: str, old: list[Manifest], new: list[Manifest]) -> list[Manifest]:
    """Merges the entries that have the same key, keeps the old order, and appends the others."""
    key, unmatched, result = _MERGE_KEYS[field], list(new), []
    for entry in old:
        match = next(
            (candidate for candidate in unmatched if candidate.get(key) == entry.get(key)), None
        )
        if match is None:
            result.append(entry)
        else:
            unmatched.remove(match)
            result.append(_merge_field(field, entry, match))
    return result + unmatched
