"""`--set` and `--unset`: changes one field of a manifest, given its path."""

import difflib
import itertools
import re
from dataclasses import dataclass
from typing import Any

import yaml

from rankwise.text import clip, count
from rankwise_cli.errors import InputError
from rankwise_cli.manifests import field_types, kube_yaml
from rankwise_cli.manifests.field_types import FieldType
from rankwise_operator.api.base import Manifest

_NAME = r"(?:\\.|[^\\.\[\]=])+"
_STEP = rf"\.(?P<name>{_NAME})|\[(?P<index>-?[0-9]{{1,6}})\]|\[(?P<key>\w+)=(?P<value>[^\]]+)\]"
_ASSIGNMENT = re.compile(r"((?:\\.|\[[^\]]*\]|[^\\=\[])+)=(.*)", re.DOTALL)
_EXPECTED = {
    "integer": "a whole number",
    "boolean": "true or false",
    "string": "text, in quotes if it begins with a bracket or has a colon",
    "array": "a list, as in [a, b]",
    "object": "a mapping, as in {a: b}",
}


@dataclass(frozen=True)
class _Match:
    """The item of a list whose field `key` has this value, as in `env[name=LR]`."""

    key: str
    value: object


_Step = str | int | _Match


def set_field(manifest: Manifest, flag: str) -> None:
    """Carries out a `--set PATH=VALUE` in place, and creates what leads to that field."""
    if not (match := _ASSIGNMENT.fullmatch(flag)):
        raise InputError(
            f"--set: expected PATH=VALUE, as in spec.nodes=2, but got {clip(flag, 60)}"
        )
    path, text = match.groups()
    try:
        steps, kind = _parse(path)
        parent, place = _find(manifest, steps, creates=True)
        parent[place] = _typed(_loaded(text) if kind.kinds & {"array", "object"} else text, kind)
    except ValueError as error:
        raise InputError(f"--set {path}: {error}") from None


def unset_field(manifest: Manifest, path: str) -> None:
    """Carries out an `--unset PATH` in place."""
    try:
        parent, place = _find(manifest, _parse(path)[0], creates=False)
    except ValueError as error:
        raise InputError(f"--unset {path}: {error}") from None
    del parent[place]


def _parse(path: str) -> tuple[list[_Step], FieldType]:
    """The steps of a path, checked against the schema, and the type of the field at its end."""
    found = list(re.finditer(_STEP, f".{path}"))
    if "".join(step[0] for step in found) != f".{path}":
        raise ValueError("expected a path such as spec.nodes, spec.command[1] or spec.env[name=A]")
    kind, steps, so_far = field_types.of_job(), list[_Step](), ""
    if found[0]["name"] in kind.fields["spec"].fields:
        raise ValueError(f"did you mean spec.{path}?")
    for number, step in enumerate(found):
        if "array" in kind.kinds:
            steps.append(_item(step, kind.member, so_far))
            kind = kind.member
        elif "object" not in kind.kinds:
            raise ValueError(f"{so_far} is a single value, and has no parts")
        elif not step["name"]:
            raise ValueError(f"{so_far} is not a list; name its field after a dot")
        elif kind.fields:
            steps.append(step["name"])
            kind = _field(kind, step["name"])
        else:  # the values of such a mapping are text, so any further dots are part of the key
            key = "".join(rest[0] for rest in found[number:])[1:]
            return [*steps, re.sub(r"\\(.)", r"\1", key)], kind.member
        so_far = f"{so_far}{step[0]}".removeprefix(".")
    return steps, kind


def _item(step: re.Match[str], kind: FieldType, so_far: str) -> int | _Match:
    if step["index"]:
        return int(step["index"])
    if step["key"] and kind.fields:
        return _Match(step["key"], _typed(step["value"], _field(kind, step["key"])))
    by_name = f" or {so_far}[name={step['name'] or 'NAME'}]" if "name" in kind.fields else ""
    raise ValueError(f"{so_far} is a list; choose an item, as in {so_far}[0]{by_name}")


def _field(kind: FieldType, name: str) -> FieldType:
    if name in kind.fields:
        return kind.fields[name]
    known = {field.lower(): field for field in kind.fields}
    close = [known[field] for field in difflib.get_close_matches(name.lower(), known, n=1)]
    # A field is often right but for its place, as maxRestarts is without failurePolicy.
    nearby = [
        f"{outer}.{inner}"
        for outer, below in kind.fields.items()
        for inner in below.fields
        if inner == name
    ]
    if close := nearby or close:
        raise ValueError(f"{name} is not a known field; did you mean {close[0]}?")
    raise ValueError(f"{name} is not a known field; use one of {', '.join(kind.fields)}")


def _find(manifest: Manifest, steps: list[_Step], creates: bool) -> tuple[Any, str | int]:
    """The mapping or list that holds the field at the end of the steps, and its place in that."""
    parent: Any = manifest
    for step, following in itertools.pairwise(steps):
        place = _place(parent, step, creates)
        if parent[place] is None:
            parent[place] = {} if isinstance(following, str) else []
        parent = parent[place]
    return parent, _place(parent, steps[-1], creates)


def _place(parent: Any, step: _Step, creates: bool) -> str | int:
    """The key or index for one step. With `creates`, a missing entry is added."""
    is_of_right_type = isinstance(parent, dict if isinstance(step, str) else list)
    if not is_of_right_type:
        raise ValueError("the manifest has a value of another type on the way there; correct that")
    if isinstance(step, str):
        if step in parent:
            return step
    elif isinstance(step, int):
        if -len(parent) <= step < len(parent):
            return step
        if step != len(parent):
            raise ValueError(f"the list has {count(len(parent), 'item')}; they count from 0")
    else:
        for index, item in enumerate(parent):
            if isinstance(item, dict) and item.get(step.key) == step.value:
                return index
    if not creates:
        raise ValueError("is not set; --dry-run shows what is")
    if isinstance(step, str):
        parent[step] = None
        return step
    parent.append({step.key: step.value} if isinstance(step, _Match) else None)
    return len(parent) - 1


def _loaded(text: str) -> object:
    """Reads a list or a mapping, and leaves each value in it as the text that was typed."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError("is not valid YAML; check its brackets and quotes") from None


def _typed(value: object, kind: FieldType) -> object:
    """Gives text, or each text in a list or mapping, the type of its field."""
    if isinstance(value, list) and "array" in kind.kinds:
        return [_typed(item, kind.member) for item in value]
    if isinstance(value, dict) and "object" in kind.kinds:
        return {
            name: _typed(item, _field(kind, name) if kind.fields else kind.member)
            for name, item in value.items()
        }
    if isinstance(value, str):
        if "integer" in kind.kinds and re.fullmatch("[-+]?[0-9]{1,19}", value):
            return int(value)
        if "boolean" in kind.kinds and (answer := kube_yaml.as_boolean(value)) is not None:
            return answer
        if "string" in kind.kinds:
            return value
    remedy = "; to remove the field, use --unset" if value in (None, "", "null") else ""
    got = clip(repr(value or ""), 60)
    raise ValueError(f"expected {_EXPECTED[min(kind.kinds)]}, but got {got}{remedy}")
