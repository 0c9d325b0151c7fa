"""Says where each tensor is in a state, so that the shards of different ranks can be matched.

The tensors' indices cannot do that, since ranks may have other tensors, or another order.
"""

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

TensorPath = tuple[object, ...]  # the keys and positions that lead to a tensor


@dataclass(frozen=True)
class _Saved:
    index: int


class _Inert:
    """Stands for any object in a skeleton, and only collects what that would be made of."""

    parts: list[Any]
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **options: Any) -> "_Inert":
        made = super().__new__(cls)
        made.parts, made.entries = [*args], options
        return made

    def __call__(self, *args: Any) -> "_Inert":
        return _Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.parts.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, items: Iterable[Any]) -> None:
        self.parts.extend(items)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Saved if (module, name) == ("rankwise.resume.contents", "saved_tensor") else _Inert


def find_paths(skeleton: bytes) -> dict[TensorPath, int]:
    """The index of the tensor at each path. It builds none of the script's objects."""
    found: dict[TensorPath, int] = {}
    seen: set[int] = set()

    def visit(value: Any, path: TensorPath) -> None:
        if isinstance(value, _Saved):
            found[path] = value.index
        elif isinstance(value, _Inert | dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, _Inert):
                visit(value.entries, path)
                visit(value.parts, (*path, None))
            elif isinstance(value, dict):
                for position, (key, item) in enumerate(value.items()):
                    visit(item, (*path, key if isinstance(key, str | int) else (position,)))
            else:
                for position, item in enumerate(value):
                    visit(item, (*path, position))

    visit(_Unpickler(io.BytesIO(skeleton)).load(), ())
    return found
