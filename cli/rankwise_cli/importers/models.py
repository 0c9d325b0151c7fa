"""Reads another operator's manifest, so that every field which is not understood can be named."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from rankwise_cli.errors import InputError
from rankwise_cli.manifests.validation import MAX_PROBLEMS
from rankwise_operator.api import problems
from rankwise_operator.api.base import Manifest, OpenModel
from rankwise_operator.api.pod import Container, PodSpec


class Foreign(OpenModel):
    """A part of another operator's manifest. `leftovers` reports each undeclared field.

    So declare a field only if the importer carries it over, writes a note on it, or can safely
    ignore it.
    """


T = TypeVar("T", bound=Foreign)


class Labelled(Foreign):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Metadata(Labelled):
    name: str | None = None
    generate_name: str | None = None
    namespace: str | None = None
    # What a cluster has added.
    uid: Any = None
    generation: Any = None
    resource_version: Any = None
    creation_timestamp: Any = None
    managed_fields: Any = None
    self_link: Any = None


class Object(Foreign):
    api_version: str
    kind: str
    metadata: Metadata
    status: Any = None


class _Container(Container):
    command: list[str] | None = None
    args: list[str] | None = None
    ports: list[Manifest] | None = None


class Pod(PodSpec):
    containers: list[_Container] | None = None  # type: ignore[assignment]


class Template(Foreign):
    metadata: Labelled = Labelled()
    spec: Pod = Pod()

    def pod(self) -> Manifest:
        metadata = {"labels": self.metadata.labels, "annotations": self.metadata.annotations}
        return {"metadata": metadata, "spec": self.spec.manifest()}


def read(model: type[T], document: Manifest) -> T:
    try:
        return model.model_validate(document, extra="allow")
    except ValidationError as error:
        raise InputError(*problems.describe(error)[:MAX_PROBLEMS]) from None


def leftovers(value: object, where: str = "") -> Iterator[str]:
    """The paths of the fields that no model declares."""
    if isinstance(value, Foreign):
        extra = (value.model_extra or {}).items()
        yield from (f"{where}{name}" for name, item in extra if item not in (None, {}, []))
        for name, field in type(value).model_fields.items():
            yield from leftovers(getattr(value, name), f"{where}{field.alias}.")
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leftovers(item, f"{where}{key}.")
