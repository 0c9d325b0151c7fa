"""A script's first imports, for a node that has not seen it run. Nothing can come before them."""

import ast
import contextlib
import os
import sys
from collections.abc import Iterator

from rankwise.launchers.torchrun import python_target
from rankwise.protocol.standby import Import
from rankwise.warm import origins


def script() -> tuple[str, str] | None:
    """Its file, and the folder that the interpreter is going to put first on `sys.path`."""
    if sys.argv[0] == "-m":
        words = sys.orig_argv[python_target(sys.orig_argv) or 0 :]
        return (f"{words[1]}.py", os.getcwd()) if words[:1] == ["-m"] else None
    return sys.argv[0], os.path.dirname(os.path.realpath(sys.argv[0]))


def first_imports(file: str, folder: str) -> list[Import]:
    """Up to the first other statement, or the first import of the user's own code."""
    found: list[Import] = []
    original = sys.path[:]
    sys.path[:0] = [] if getattr(sys.flags, "safe_path", False) else [folder]
    with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
        for name, members in _leading(ast.parse(source.read())):
            spec = origins.find(name.partition(".")[0])
            if not spec or not origins.is_library(origin := origins.file_of(spec)):
                break
            found.append(Import(name, origin, tuple(sys.path), os.getcwd(), members=members))
    sys.path[:] = original
    return found


def _leading(module: ast.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    for statement in module.body:
        match statement:
            case ast.Import(names):
                yield from ((it.name, ()) for it in names)
            case ast.ImportFrom(str(name), names, 0):
                yield name, tuple(it.name for it in names)
            case ast.Expr(ast.Constant()):
                pass
            case _:
                return
