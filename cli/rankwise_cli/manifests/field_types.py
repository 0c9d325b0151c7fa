"""The type of every field of a job, down to those of its pod template."""

import copy
import functools
from dataclasses import dataclass

from kubernetes.client import V1PodSpec

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.crd import job_schema


@dataclass(frozen=True)
class FieldType:
    """A part of a JSON schema."""

    schema: Manifest

    @property
    def kinds(self) -> set[str]:
        """JSON's names for what the field takes. A port, for one, is an integer or a string."""
        return {choice.get("type", "string") for choice in self._choices}

    @property
    def fields(self) -> dict[str, "FieldType"]:
        """The fields of an object. A mapping with keys of the user's own has none."""
        known = self._choices[0].get("properties", {})
        return {name: FieldType(schema) for name, schema in known.items()}

    @property
    def member(self) -> "FieldType":
        """The type of a list's items, or of a mapping's values."""
        schema = self._choices[0]
        member = schema.get("items") or schema.get("additionalProperties")
        return FieldType(member if isinstance(member, dict) else {})

    @property
    def _choices(self) -> list[Manifest]:
        choices = self.schema.get("anyOf", [self.schema])
        return [_resolved(choice) for choice in choices if choice.get("type") != "null"]


@functools.cache
def of_job() -> FieldType:
    """The CRD's schema, with Kubernetes' own for the parts that the CRD leaves open."""
    spec = copy.deepcopy(job_schema()["properties"]["spec"])
    fields, trainer = spec["properties"], _pod_schema()["$defs"]["V1Container"]["properties"]
    fields["template"]["properties"]["spec"] = _pod_schema()
    fields["env"], fields["resources"] = trainer["env"], trainer["resources"]
    text = {"type": "string"}
    mapping = {"type": "object", "additionalProperties": text}
    metadata = _object(name=text, namespace=text, labels=mapping, annotations=mapping)
    return FieldType(_object(metadata=metadata, spec=spec))


def _object(**fields: Manifest) -> Manifest:
    return {"type": "object", "properties": fields}


@functools.cache
def _pod_schema() -> Manifest:
    return dict(V1PodSpec.model_json_schema(mode="serialization"))


def _resolved(schema: Manifest) -> Manifest:
    name = schema.get("$ref", "").rpartition("/")[2]
    return dict(_pod_schema()["$defs"][name]) if name else schema
