"""YAML as kubectl understands it, which is neither quite YAML 1.1, as in PyYAML, nor 1.2."""

import math
import re
import sys
from collections.abc import Iterable
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import ConstructorError

MAX_VALUES = 200_000  # in one file, with every alias expanded
TOO_MANY_VALUES = f"holds over {MAX_VALUES:,} values; give a file with only the job's manifest"
TOO_LARGE_EXPANDED = "is too large once its aliases are expanded"

_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
# Unlike in PyYAML, `y` is a boolean and `3e-4` a number, while `12:30` and dates are text.
_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": f"{_TRUE}|{_FALSE}",
    "int": "[-+]?(0[xX][0-9a-fA-F_]+|0[oO]?[0-7_]+|0[bB][01_]+|0|[1-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": "<<",
}
_TAG = "tag:yaml.org,2002:"


class _Loader(Composer, yaml.CSafeLoader):
    """Parses with libyaml, whose Go port kubectl uses, and builds the nodes in Python.

    Deep nesting then raises `RecursionError`, where the C code would crash the process.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def __init__(self, data: bytes) -> None:
        yaml.CSafeLoader.__init__(self, data)
        Composer.__init__(self)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        if isinstance(event, yaml.NodeEvent) and not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # an anchor may be defined again
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        return {_as_key(key): value for key, value in mapping.items()}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value} is given twice; remove one"
                    raise ConstructorError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    """Writes a repeated value out in full, never as an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Escapes Unicode's own line breaks, which a reader would otherwise change."""
        style = '"' if re.search("[\x85\u2028\u2029]", data) else None
        return self.represent_scalar(f"{_TAG}str", data, style)


def _as_key(key: object) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)


def as_boolean(text: str) -> bool | None:
    """What the text means in a field that takes true or false, if it means either."""
    return bool(re.fullmatch(_TRUE, text)) if re.fullmatch(_SCALARS["bool"], text) else None


def _boolean(_: _Loader, node: yaml.ScalarNode) -> bool:
    return bool(re.fullmatch(_TRUE, node.value))


def _integer(_: _Loader, node: yaml.ScalarNode) -> int:
    digits = node.value.replace("_", "")
    return int(digits, 8 if re.fullmatch("[-+]?0[0-7]+", digits) else 0)


def _number(loader: _Loader, node: yaml.ScalarNode) -> float:
    number = loader.construct_yaml_float(node)
    if not math.isfinite(number):
        problem = f"{node.value} is not a finite number; put it in quotes if it is text"
        raise ConstructorError(problem=problem, problem_mark=node.start_mark)
    return int(number) if number.is_integer() else number


for _name, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$"), None)
for _name, _constructor in (("bool", _boolean), ("int", _integer), ("float", _number)):
    _Loader.add_constructor(_TAG + _name, _constructor)
_Dumper.add_representer(str, _Dumper.represent_str)


def _check_size(data: bytes) -> None:
    """Refuses too many values, from the parser's events alone: building them is far slower."""
    values = 0
    values_by_anchor: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []  # each collection's anchor, and the count before it
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.ScalarEvent):
            values, values_by_anchor[event.anchor] = values + 1, 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            values += 1
            if len(unclosed) > sys.getrecursionlimit():
                raise RecursionError
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            values_by_anchor[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += values_by_anchor.get(event.anchor, 1)
        if values > MAX_VALUES:
            is_alias = isinstance(event, yaml.AliasEvent)
            raise ValueError(TOO_LARGE_EXPANDED if is_alias else TOO_MANY_VALUES)


def load_all(data: bytes) -> list[Any]:
    _check_size(data)
    return list(yaml.load_all(data, _Loader))


def dump_all(documents: Iterable[Any]) -> str:
    """Writes YAML, quoting each string that kubectl or PyYAML would read as something else."""
    return yaml.dump_all(
        documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf
    )
