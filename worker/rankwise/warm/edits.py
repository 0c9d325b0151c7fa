"""Decides whether a standby's imports still hold after the user's files have changed.

It does so at the release, before the script's first line, since a rank that has joined its peers
can no longer start over. The code that may run before the script's last import of a library must
be as it was. Libraries also import parts of themselves lazily, at any time, so the code after that
must bring no new library, and no new change of the process's state.
"""

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder

from rankwise.library import origins
from rankwise.protocol.standby import SOURCE_ENCODING, ImportRecord, RecordedImport, SourceLine
from rankwise.warm import process_state
from rankwise.warm.outline import Outline, Prelude, modules_named, state_changes


class ImportsChanged(Exception):
    """The script may no longer import its libraries as the standby did. The text says why."""

    def __init__(self, reason: str, is_lasting: bool = True) -> None:
        """`is_lasting` is false if the next edit will probably undo this."""
        super().__init__(reason)
        self.is_lasting = is_lasting


class Edits:
    """How the user's files differ from those with which an import record was made."""

    def __init__(self, record: ImportRecord, sources: Mapping[str, str]) -> None:
        """`sources` has the files as they were, where the agent could read them in time."""
        self._files, self._record = list(record.source_mtimes), record
        self._old = {file: text.encode(SOURCE_ENCODING) for file, text in sources.items()}
        self._new = {file: new for file in self._files if (new := self._edited(file)) is not None}
        self._own_names = {part for file in self._files for part in file[:-3].split(os.sep)[-2:]}

    def __bool__(self) -> bool:
        return bool(self._new)

    def carry_over(
        self, imports: Sequence[RecordedImport], use_generators: bool
    ) -> list[RecordedImport]:
        """The imports as the edited script makes them, on its new lines. Raises `ImportsChanged`.

        `use_generators` says that one of them has advanced a random generator.
        """
        libraries = [entry for entry in imports if not origins.is_standard(entry.name)]
        if not (self._new and libraries):
            return list(imports)
        edited = {file: self._parse_edited(file) for file in self._new}
        moves = self._match_prelude([entry for entry in libraries if entry.callers], edited)
        if lazy := [entry for entry in libraries if not entry.callers]:
            for file, outline in edited.items():
                self._check_for_lazy(file, outline, lazy[-1], use_generators)
        return [
            replace(entry, callers=tuple(_moved(caller, moves) for caller in entry.callers))
            for entry in imports
        ]

    def _edited(self, file: str) -> bytes | None:
        """The file's new content, or None if it is as it was."""
        if file not in self._old:
            with contextlib.suppress(OSError):  # a generated file may simply be gone
                if os.stat(file).st_mtime_ns != self._record.source_mtimes[file]:
                    raise ImportsChanged(f"{file} has changed, and cannot be compared")
            return None
        if (new := _read(file)) is None:
            return b"" if file.startswith(os.path.join(os.getcwd(), "")) else None
        return None if new == self._old[file] else new

    def _parse_edited(self, file: str) -> Outline:
        try:
            return Outline(self._new[file])
        except (SyntaxError, ValueError):
            raise ImportsChanged(f"{file} has a syntax error", is_lasting=False) from None

    def _match_prelude(
        self, imports: Sequence[RecordedImport], edited: Mapping[str, Outline]
    ) -> dict[str, dict[int, int]]:
        """Checks the code before the last of these imports. Returns where its lines have moved."""
        if not imports:
            return {}
        last, files = imports[-1], self._files
        ends = [entry.latest_source or "" for entry in imports]
        if set(ends) <= set(files):
            files = files[: max(map(files.index, ends)) + 1]
        lines = [(caller.file, caller.line) for entry in imports for caller in entry.callers]
        files = list(dict.fromkeys([*files, *(file for file, _ in lines)]))
        if edited.keys().isdisjoint(files):
            return {}
        outlines = {file: Outline(self._old.get(file, b"")) for file in files}
        stack = [(caller.file, caller.line) for caller in last.callers]
        prelude, moves = Prelude(outlines, stack, lines, self._is_standard), {}
        for file in filter(edited.__contains__, files):
            if isinstance(match := prelude.match(file, edited[file]), int):
                where = f"at line {match}, which may run before the import of {last.name}"
                raise ImportsChanged(f"{file} has changed {where}")
            moves[file] = match
        return moves

    def _check_for_lazy(
        self, file: str, outline: Outline, lazy: RecordedImport, with_seeds: bool
    ) -> None:
        """Checks what is new in a file, and in the user's files that it has begun to import."""
        unchecked, seen = [(file, Outline(self._old[file]), outline)], set(self._files)
        for file, old, new in unchecked:
            before, after = state_changes(old, with_seeds), state_changes(new, with_seeds)
            if differing := [(before | after)[text] for text in before.keys() ^ after.keys()]:
                where = f"at line {min(differing)}, which may affect the import of {lazy.name}"
                raise ImportsChanged(f"{file} has changed {where}")
            for name in sorted(_imported(new) - _imported(old)):
                own = list(_own_files(name, file, lazy.path))
                if not own and self._is_new_library(name):
                    raise ImportsChanged(f"{file} now imports {name}")
                for added in set(own) - seen:
                    seen.add(added)
                    self._new[added] = _read(added) or b""
                    unchecked.append((added, Outline(b""), self._parse_edited(added)))

    def _is_new_library(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in ("", "rankwise") or package in sys.modules or origins.is_standard(name):
            return False
        return bool((spec := origins.find(package)) and origins.is_library(origins.file_of(spec)))

    def _is_standard(self, name: str) -> bool:
        return origins.is_standard(name) and name.partition(".")[0] not in self._own_names


def check_unconditional(imports: Iterable[RecordedImport]) -> None:
    """Raises `ImportsChanged` if a changed file of settings could turn one of these imports off."""
    lines_of = functools.cache(_top_level_imports)
    for entry in imports:
        for caller in () if origins.is_standard(entry.name) else entry.callers:
            if caller.line not in lines_of(caller.file):
                where = f"the import of {entry.name} at line {caller.line} of {caller.file}"
                raise ImportsChanged(f"a file has changed that may decide on {where}")


def _top_level_imports(file: str) -> set[int]:
    """The lines of the imports that run whenever the file does."""
    body = ast.parse(_read(file) or b"").body
    return {node.lineno for node in body if isinstance(node, ast.Import | ast.ImportFrom)}


def check_shadows(names: Iterable[str], path: Sequence[str], folder: str) -> None:
    """Raises `ImportsChanged` if one of these top-level modules would now be the user's file."""
    path = [os.path.join(folder, entry) for entry in path]
    present: set[str] = set()
    for entry in path:
        with contextlib.suppress(OSError):
            if not origins.is_installed(os.path.join(entry, "module")):
                present.update(file.partition(".")[0] for file in os.listdir(entry))
    for name in sorted(present.intersection(names).difference(sys.builtin_module_names)):
        spec, loaded = PathFinder.find_spec(name, path), sys.modules.get(name)
        if spec and spec.origin and not origins.is_installed(spec.origin):
            file = os.path.abspath(spec.origin)
            if file != os.path.abspath(process_state.file_of(loaded) or ""):
                raise ImportsChanged(f"{name} is now {file}")


def _moved(caller: SourceLine, moves: Mapping[str, Mapping[int, int]]) -> SourceLine:
    """The first line, after the edit, of the statement that the caller's line was part of."""
    lines = moves.get(caller.file, {})
    start = max((line for line in lines if line <= caller.line), default=None)
    return replace(caller, line=lines[start]) if start else caller


def _imported(outline: Outline) -> set[str]:
    return {name for node in ast.walk(outline.tree) for name in modules_named(node)}


def _own_files(name: str, importer: str, path: Sequence[str]) -> Iterator[str]:
    """The user's files that an import of this name runs."""
    parts = name.lstrip(".").split(".")
    if dots := len(name) - len(name.lstrip(".")):
        path = [os.path.join(importer, *[os.pardir] * dots)]
    for folder in path:
        for count in range(1, len(parts) + 1):
            stem = os.path.abspath(os.path.join(folder, *parts[:count]))
            for file in (f"{stem}.py", os.path.join(stem, "__init__.py")):
                if os.path.isfile(file) and not origins.is_library(file):
                    yield file


def _read(file: str) -> bytes | None:
    with contextlib.suppress(OSError), open(file, "rb") as source:
        return source.read()
    return None
