"""Reads the imports at the top of a script, for a standby that has no import record yet.

No code of the script's runs before them, so they are safe to make early.
"""

import ast
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankwise.launchers.torchrun import python_target
from rankwise.library import origins
from rankwise.protocol.standby import RecordedImport, SourceLine
from rankwise.warm.edits import ImportsChanged


def script() -> tuple[str, str] | None:
    """The script's file, and the folder that the interpreter will put first on `sys.path`."""
    if sys.argv[0] == "-m":
        words = sys.orig_argv[python_target(sys.orig_argv) or 0 :]
        return (f"{words[1]}.py", os.getcwd()) if words[:1] == ["-m"] else None
    return sys.argv[0], os.path.dirname(os.path.realpath(sys.argv[0]))


def first_imports(file: str, folder: str) -> list[RecordedImport]:
    """The script's imports, up to its first other statement or import of the user's own code."""
    found: list[RecordedImport] = []
    original = sys.path[:]
    sys.path[:0] = [] if getattr(sys.flags, "safe_path", False) else [folder]
    with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
        for name, fromlist, line in _leading(ast.parse(source.read())):
            spec = origins.find(name.partition(".")[0])
            if not spec or not origins.is_library(origin := origins.file_of(spec)):
                break
            entry = RecordedImport(name, origin, tuple(sys.path), os.getcwd(), fromlist=fromlist)
            callers = (SourceLine(os.path.abspath(file), line),)
            found.append(replace(entry, callers=callers, latest_source=callers[0].file))
    sys.path[:] = original
    return found


def carry_over(imports: Sequence[RecordedImport], file: str, folder: str) -> list[RecordedImport]:
    """The imports on the lines where the script has them now. Raises `ImportsChanged`."""
    current = (
        entry for entry in first_imports(file, folder) if not origins.is_standard(entry.name)
    )
    carried = []
    for entry in imports:
        now = entry if origins.is_standard(entry.name) else next(current, None)
        if not now or (now.name, now.fromlist) != (entry.name, entry.fromlist):
            raise ImportsChanged(f"{file} has changed at or before its import of {entry.name}")
        carried.append(replace(entry, callers=now.callers))
    return carried


def _leading(module: ast.Module) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """Yields each leading import's module, the names that it takes from that, and its line."""
    for statement in module.body:
        match statement:
            case ast.Import(names):
                yield from ((alias.name, (), statement.lineno) for alias in names)
            case ast.ImportFrom(str(name), names, 0):
                yield name, tuple(alias.name for alias in names), statement.lineno
            case ast.Expr(ast.Constant()):
                pass
            case _:
                return
