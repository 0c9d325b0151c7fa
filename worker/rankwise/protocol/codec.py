"""Dataclasses to JSON and back, with every type checked.

A job keeps its worker through operator upgrades, so the two ends may differ in version. Unknown
keys are therefore skipped, and so is a field with an unknown enum value if it has a default. A new
field needs a default. A field's name is its JSON key. To rename a field that has been released,
keep its key in the class's `JSON_KEYS`, by field name.
"""

import dataclasses
import enum
import functools
import json
import math
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


class Word(str, enum.Enum):
    """An enum whose members are their own text (`enum.StrEnum` needs Python 3.11)."""

    __str__ = str.__str__


class UnknownWord(ValueError):
    """An enum value from a later version, in a place where no default can stand in for it."""


def dumps(value: Any) -> str:
    return json.dumps(value, default=_fields, ensure_ascii=False, separators=(",", ":"))


def loads(kind: type[T], text: str | bytes) -> T:
    """Raises ValueError unless the text is JSON with the shape of `kind`."""
    return build(kind, parse(text))


def parse(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def build(kind: type[T], data: Any) -> T:
    """Like `loads`, for JSON that has been parsed already."""
    return typing.cast(T, _build(kind, data))


def _fields(value: Any) -> dict[str, Any]:
    """A dataclass as a JSON object. A None is left out where that is the default."""
    kind: type = type(value)
    return {
        key: item
        for key, field in _fields_by_key(kind).items()
        if (item := getattr(value, field.name)) is not None or field.default is not None
    }


@functools.cache
def _fields_by_key(kind: type) -> dict[str, "dataclasses.Field[Any]"]:
    keys = getattr(kind, "JSON_KEYS", {})
    return {keys.get(field.name, field.name): field for field in dataclasses.fields(kind)}


def _build(kind: Any, data: Any) -> Any:
    if type(data) is int and abs(data) >= 2**63:
        raise ValueError("expected a number that Kubernetes can store")
    if type(data) is kind and kind is not float:
        return data
    origin, arguments = _shape(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _build(arguments[0], data)
    if origin is tuple and isinstance(data, list):
        return tuple(_build(arguments[0], item) for item in data)
    if origin is dict and isinstance(data, dict):
        # JSON has only text for keys, so `int` turns a number's back.
        return {arguments[0](key): _build(arguments[1], item) for key, item in data.items()}
    if origin is None:
        if kind is float and type(data) in (int, float) and abs(data) < math.inf:
            return data
        if isinstance(data, dict) and isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return _build_dataclass(kind, data)
        if issubclass(kind, Word) and isinstance(data, str):
            try:
                return kind(data)
            except ValueError as error:
                raise UnknownWord(str(error)) from None
    raise ValueError(f"expected {kind.__name__}, got {type(data).__name__}")


def _build_dataclass(kind: type, data: dict[str, Any]) -> Any:
    hints, fields = _hints(kind), _fields_by_key(kind)
    values = {}
    for key, item in data.items():
        if field := fields.get(key):
            try:
                values[field.name] = _build(hints[field.name], item)
            except UnknownWord:
                if field.default is field.default_factory is dataclasses.MISSING:
                    raise
    try:
        return kind(**values)
    except TypeError as error:
        raise ValueError(str(error)) from None


@functools.cache
def _shape(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)
