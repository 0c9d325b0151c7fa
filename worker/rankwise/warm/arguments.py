"""Finds out whether an import depends on the script's arguments, as in `--nodes=$(NNODES)`."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any


class _WatchedList(list[str]):
    """Stands in for `sys.argv`, and reports any use but that of the program's name."""

    on_use: Callable[[], None]

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self.on_use()
        return super().__getitem__(index)

    def __radd__(self, other: list[str]) -> list[str]:
        return [*other, *self]


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def report_and_call(words: _WatchedList, *args: Any, **options: Any) -> Any:
        words.on_use()
        return method(words, *args, **options)

    return report_and_call


_UNWATCHED = ("__new__", "__init__", "__getattribute__", "__class_getitem__", "__getitem__")
for _name, _method in vars(list).items():
    if callable(_method) and _name not in (*_UNWATCHED, "__len__", "__setitem__"):
        setattr(_WatchedList, _name, _reporting(_method))


@contextlib.contextmanager
def watching(name: str, on_use: Callable[[], None], on_kept: Callable[[], None]) -> Iterator[None]:
    """Watches `sys.argv` or `sys.orig_argv`. If a library keeps the list, that stays in place."""
    watched = getattr(sys, name)
    if not isinstance(watched, _WatchedList):
        setattr(sys, name, watched := _WatchedList(watched))
    watched.on_use = on_use
    yield
    watched.on_use = lambda: None
    if getattr(sys, name) is watched:
        reference = weakref.ref(watched)
        setattr(sys, name, list(watched))
        del watched
        if (kept := reference()) is not None:
            setattr(sys, name, kept)
            on_kept()
