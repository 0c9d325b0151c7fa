"""Replaces the code in a working folder, and leaves all that the job has written there."""

import contextlib
import filecmp
import glob
import itertools
import os
from dataclasses import replace
from pathlib import Path

from rankwise.agent.setup.workspace import Workspace
from rankwise.console import log


def install(old: Workspace, new: Workspace) -> Workspace:
    """Brings what differs from `new`, which was unpacked elsewhere, into the folder of `old`.

    A file whose code has not changed stays as it is, even if the job has changed it. Whatever else
    of the job's is in the way gets another name. Nothing is written through a link.
    """
    assert old.files
    assert new.files
    folder, source, shipped = Path(old.files), Path(new.files), dict(old.shipped)
    for name in old.shipped:
        if old.contents[name] != new.contents.get(name):
            _remove_unless_changed(folder, name, shipped.pop(name))
    for name in new.shipped:
        if name not in shipped or not os.path.lexists(folder / name):
            path = _make_room(folder, name, source / name)
            path.unlink(missing_ok=True)
            os.link(source / name, path, follow_symlinks=False)  # so that a retry finds it too
            _remove_bytecode(path)
            shipped[name] = path.lstat().st_mtime_ns
    for name in old.shipped.keys() - new.shipped.keys():
        _remove_empty_parents(folder, name)
    return replace(old, version=new.version, shipped=shipped, contents=new.contents)


def _remove_unless_changed(folder: Path, name: str, modified_at: int) -> None:
    path = folder / name
    with contextlib.suppress(OSError):
        if _has_no_link(path.parent) and path.lstat().st_mtime_ns == modified_at:
            path.unlink()
            _remove_bytecode(path)


def _has_no_link(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def _make_room(folder: Path, name: str, new: Path) -> Path:
    """Returns the path for a new file, after making its folders."""
    *parents, file = Path(name).parts
    for part in parents:
        folder /= part
        if folder.is_symlink() or not folder.is_dir():
            _move_aside(folder)
            folder.mkdir()
    path = folder / file
    if path.is_dir() and not path.is_symlink():
        _remove_empty_folders(path)
    are_files = all(one.is_file() and not one.is_symlink() for one in (path, new))
    if not (are_files and filecmp.cmp(path, new, shallow=False)):
        _move_aside(path)
    return path


def _move_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (f"{path}.before-sync-{number}" for number in itertools.count(1))
        path.rename(free := next(name for name in names if not os.path.lexists(name)))
        log(f"the new code has a {path.name}, so the job's own is kept as {free}")


def _remove_bytecode(path: Path) -> None:
    """Python would miss an edit that keeps a file's size, and comes within the same second."""
    if path.suffix == ".py":
        for compiled in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
            compiled.unlink()
        with contextlib.suppress(OSError):
            (path.parent / "__pycache__").rmdir()


def _remove_empty_parents(folder: Path, name: str) -> None:
    """An empty folder would still be imported, as a namespace package."""
    with contextlib.suppress(OSError):
        for parent in Path(name).parents[:-1]:
            if _has_no_link(folder / parent):
                (folder / parent).rmdir()


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
