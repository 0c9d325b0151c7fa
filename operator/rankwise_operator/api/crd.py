"""The CustomResourceDefinition, derived from the model."""

import functools
from typing import Any

from rankwise_operator.api.base import GROUP, KIND, PLURAL, VERSION, Manifest, rules
from rankwise_operator.api.job import JOB_RULES, TrainingJob
from rankwise_operator.api.spec import MUTABLE, NOT_RESIZABLE, SIZE_FIELDS, SPEC_RULES
from rankwise_operator.api.status import SUSPENDED

_RULES = "x-kubernetes-validations"
_COLUMNS = (
    ("Phase", "string", ".status.phase"),
    ("Nodes", "integer", ".spec.nodes"),
    ("Ranks", "integer", ".status.worldSize"),
    ("Restarts", "integer", ".status.restarts"),
    ("Step", "integer", ".status.progress.step"),
    ("Steps/s", "number", ".status.progress.stepsPerSecond"),
    ("Goodput", "number", ".status.progress.goodput"),
    ("Age", "date", ".metadata.creationTimestamp"),
    ("Message", "string", ".status.message"),
)
# Only `kubectl get -o wide` shows these, after the others.
_WIDE_COLUMNS = (
    ("Current", "integer", ".status.nodes"),
    ("Min", "integer", ".spec.minNodes"),
    ("Spares", "integer", ".spec.spareNodes"),
    ("Ready-Spares", "integer", ".status.spareNodes"),
    ("Degraded", "string", '.status.conditions[?(@.type=="Degraded")].status'),
)
_SCALE = {
    "specReplicasPath": ".spec.nodes",
    "statusReplicasPath": ".status.nodes",
    "labelSelectorPath": ".status.selector",
}
# The phase is checked as well as `spec.suspend`, since only the phase shows that the operator has
# stopped making pods from the old spec.
_IS_SUSPENDED = f"oldSelf.spec.suspend && oldSelf.?status.?phase.orValue('') == '{SUSPENDED}'"
# Without `resizable`, the job either has no pods yet, or has them from an older operator.
_IS_RESIZABLE = "oldSelf.?status.?resizable.orValue(!oldSelf.?status.?incarnations.hasValue())"
_NEW_REVISION, _OLD_REVISION = (f"{one}.spec.?revision.orValue(0)" for one in ("self", "oldSelf"))
_IS_SYNCED = f"{_NEW_REVISION} > {_OLD_REVISION} && self.spec.?code.?digest.hasValue()"
_NOT_SYNCED = "code cannot be changed until the job is Suspended, except by `rankwise sync`"
_REVISION_RULE = (
    f"{_NEW_REVISION} >= {_OLD_REVISION}",
    "revision cannot be lowered or removed; copy its present value into your manifest",
)


def crd() -> Manifest:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": _SCALE},
        "additionalPrinterColumns": [
            *(_column(*column) for column in _COLUMNS),
            *(_column(*column) | {"priority": 1} for column in _WIDE_COLUMNS),
        ],
        "schema": {"openAPIV3Schema": job_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{PLURAL}.{GROUP}",
            # Deleting a CRD deletes every job, so neither Helm nor Argo CD may do it.
            "annotations": {
                "helm.sh/resource-policy": "keep",
                "argocd.argoproj.io/sync-options": "Delete=false,Prune=false",
            },
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": KIND,
                "plural": PLURAL,
                "singular": KIND.lower(),
                "shortNames": ["tj"],
            },
            "versions": [version],
        },
    }


def _column(name: str, kind: str, path: str) -> Manifest:
    return {"name": name, "type": kind, "jsonPath": path}


@functools.cache
def job_schema() -> Manifest:
    """The job's OpenAPI schema, with its CEL rules. Callers share the result, so only read it."""
    source = TrainingJob.model_json_schema()
    schema = _structural(source, source.pop("$defs")) | JOB_RULES
    properties = schema["properties"]
    properties |= {name: {"type": "string"} for name in ("apiVersion", "kind")}
    properties["metadata"] = {"type": "object"}
    properties["status"] = _without_defaults(properties["status"])
    schema["required"] = ["spec"]
    spec = properties["spec"]
    fixed = [_edit_rule(name) for name in spec["properties"] if name not in MUTABLE]
    spec |= SPEC_RULES
    schema[_RULES] = schema[_RULES] + rules(*fixed, _REVISION_RULE)[_RULES]
    # The server fills in the defaults inside an object only if the object exists.
    for name in ("failurePolicy", "scheduling"):
        spec["properties"][name]["default"] = {}
    return schema


def _edit_rule(name: str) -> tuple[str, str]:
    """The CEL rule and the message that say when a spec field may change."""
    new, old = f"self.spec.{name}", f"oldSelf.spec.{name}"
    rule = f"(has({new}) ? has({old}) && {new} == {old} : !has({old})) || {_IS_SUSPENDED}"
    if name in SIZE_FIELDS:
        return f"{rule} || {_IS_RESIZABLE}", f"{name} {NOT_RESIZABLE}"
    if name == "code":
        return f"{rule} || {_IS_SYNCED}", _NOT_SYNCED
    return rule, f"{name} cannot be changed until the job is Suspended; first set suspend to true"


def _structural(node: Manifest, definitions: Manifest) -> Manifest:
    """JSON Schema in the form that Kubernetes takes: no references, no unions, no titles."""
    node = dict(node)
    if "anyOf" in node:
        node = node.pop("anyOf")[0] | node  # the only unions are optional fields
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if not isinstance(node.get("default"), int | str):
        node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    if "properties" in node:
        fields = node["properties"].items()
        node["properties"] = {name: _structural(field, definitions) for name, field in fields}
    match node.pop("additionalProperties", False):
        case True:
            node["x-kubernetes-preserve-unknown-fields"] = True
        case dict(values):
            node["additionalProperties"] = _structural(values, definitions)
    return dict(sorted(node.items(), key=lambda item: item[0] not in ("description", "type")))


def _without_defaults(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _without_defaults(value) for key, value in node.items() if key != "default"}
