"""Builds instances of a dataclass that between them show every field and every enum value."""

import dataclasses
import enum
import itertools
import types
import typing


def examples(kind):
    """Instances in which no two fields could be swapped unnoticed.

    In the first, every field differs from its default. The next ones go through the enums' values
    and set one boolean of each class at a time. The last two leave fields at their defaults: first
    all but the nested objects, then all.
    """
    full = [_Builder(variant).build(kind) for variant in range(_variants(kind))]
    return [*full, _Builder(0, _holds_object).build(kind), _Builder(0, lambda _: False).build(kind)]


class _Builder:
    """Builds one example, and counts so that each number in it is different."""

    def __init__(self, variant, sets_optional=lambda hint: True):
        self._variant, self._sets_optional = variant, sets_optional
        self._numbers = itertools.count(101)

    def build(self, hint, name=""):
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin in (types.UnionType, typing.Union):
            return self.build(arguments[0], name)
        if origin is tuple:
            count = 1 if _holds_object(hint) else 2
            return tuple(self.build(arguments[0], name) for _ in range(count))
        if origin is dict:
            return {self.build(str, "key"): self.build(arguments[1], name)}
        if dataclasses.is_dataclass(hint):
            return self._build_dataclass(hint)
        if issubclass(hint, enum.Enum):
            members = list(hint)[::-1]  # a default is the first member
            return members[self._variant % len(members)]
        number = next(self._numbers)
        return {int: number, float: number + 0.5, str: f"{name} é{number}"}[hint]

    def _build_dataclass(self, kind):
        hints, flags, values = typing.get_type_hints(kind), _flags(kind), {}
        for field in dataclasses.fields(kind):
            hint = hints[field.name]
            if field.default is not dataclasses.MISSING and not self._sets_optional(hint):
                continue
            if field.name in flags:
                is_changed = self._variant in (0, 1 + flags.index(field.name))
                values[field.name] = is_changed != (field.default is True)
            else:
                values[field.name] = self.build(hint, field.name)
        return kind(**values)


def _flags(kind):
    hints = typing.get_type_hints(kind)
    return [name for name, hint in hints.items() if hint in (bool, bool | None)]


def _holds_object(hint):
    return dataclasses.is_dataclass(hint) or any(map(_holds_object, typing.get_args(hint)))


def _variants(hint):
    """How many full examples it takes to show each enum value, and each boolean by itself."""
    if dataclasses.is_dataclass(hint):
        nested = map(_variants, typing.get_type_hints(hint).values())
        return max([1 + len(_flags(hint)), *nested])
    if isinstance(hint, enum.EnumMeta):
        return len(hint)
    return max(map(_variants, typing.get_args(hint)), default=1)
