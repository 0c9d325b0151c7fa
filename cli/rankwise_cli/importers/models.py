"""Reads another operator's manifest, so that every field which is not understood can be named."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from rankwise_cli.errors import InputError
from rankwise_cli.manifests.validation import MAX_PROBLEMS
from rankwise_operator.api import problems
from rankwise_operator.api.base import Manifest, OpenModel
from rankwise_operator.api.pod import Container, PodSpec


class Theirs(OpenModel):
    """To declare a field is to promise that it is carried over, named, or of no consequence."""


T = TypeVar("T", bound=Theirs)


class Labelled(Theirs):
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


class Object(Theirs):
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


class Template(Theirs):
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
    if isinstance(value, Theirs):
        extra = (value.model_extra or {}).items()
        yield from (f"{where}{name}" for name, it in extra if it not in (None, {}, []))
        for name, field in type(value).model_fields.items():
            yield from leftovers(getattr(value, name), f"{where}{field.alias}.")
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leftovers(item, f"{where}{key}.")
