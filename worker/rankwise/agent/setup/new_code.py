"""Replaces the code in a working folder, and leaves all that the job has written there."""

import contextlib
import filecmp
import glob
import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

from rankwise.agent.setup.workspace import Workspace
from rankwise.console import log
from rankwise.machine.volumes import mount_points


class CodeChange:
    """The difference between the code of a workspace, and new code that was unpacked elsewhere.

    Only the files that differ between the two are touched. One that is on a volume, behind a link,
    or the job's own stays as it is. The exception is Python source, which must be the same on all
    nodes: the job's own version of that gets another name.
    """

    def __init__(self, old: Workspace, new: Workspace) -> None:
        assert old.files
        assert new.files
        self._old, self._new = old, new
        self._folder, self._source, self._mounts = Path(old.files), Path(new.files), mount_points()
        self._outdated = {name for name in old.contents if self._differs(name)}
        self._due = [name for name in new.contents if self._differs(name)]

    def conflicts(self) -> list[str]:
        """A sentence for each new file that `install` would leave out as things are now."""
        found = ((name, self._obstacle(name)) for name in self._due)
        return [f"the new {name} is not used, since {why}" for name, why in found if why]

    def install(self) -> Workspace:
        """Returns the changed workspace. It can be called again after an error."""
        shipped = {name: at for name, at in self._old.shipped.items() if name not in self._outdated}
        for name in (removed := list(filter(self._is_outdated, self._outdated))):
            (self._folder / name).unlink()
            _remove_bytecode(self._folder / name)
        for name in self._due:
            if why := self._obstacle(name):
                log(f"the new {name} is not used, since {why}")
            else:
                shipped[name] = self._write(name)
        for name in removed:
            _remove_empty_parents(self._folder, name)
        old = self._old
        return replace(
            self._new, scratch=old.scratch, files=old.files, folder=old.folder, shipped=shipped
        )

    def _differs(self, name: str) -> bool:
        return self._old.contents.get(name) != self._new.contents.get(name)

    def _is_outdated(self, name: str) -> bool:
        """Whether this is a file of the old code, as it was shipped, that is to go."""
        path = self._folder / name
        if name not in self._outdated or os.path.realpath(path.parent) != str(path.parent):
            return False
        if any(str(one) in self._mounts for one in self._way_to(name)):
            return False
        with contextlib.suppress(OSError):
            return path.lstat().st_mtime_ns == self._old.shipped.get(name)
        return False

    def _way_to(self, name: str) -> list[Path]:
        """Each folder between the working folder and a file, and the file itself."""
        return [self._folder / part for part in (*Path(name).parents[-2::-1], Path(name))]

    def _obstacle(self, name: str) -> str | None:
        """Why the new file must not be written."""
        for path in self._way_to(name):
            shown, is_last = str(path.relative_to(self._folder)), path == self._folder / name
            if str(path) in self._mounts:
                return f"{shown} is a volume"
            if not os.path.lexists(path) or self._is_outdated(shown):
                return None
            is_folder = path.is_dir() and not path.is_symlink()
            if is_folder and (not is_last or self._holds_only_old_code(path)):
                continue
            if is_last and not is_folder and (path.suffix == ".py" or self._is_in_place(name)):
                return None
            return f"the job has its own {shown}"
        return None

    def _holds_only_old_code(self, folder: Path) -> bool:
        for path in folder.iterdir():
            if str(path) in self._mounts:
                return False
            if not path.is_dir() or path.is_symlink():
                if not self._is_outdated(str(path.relative_to(self._folder))):
                    return False
            elif path.name != "__pycache__" and not self._holds_only_old_code(path):
                return False
        return True

    def _is_in_place(self, name: str) -> bool:
        """Whether the job has written the very same file."""
        pair = self._folder / name, self._source / name
        if any(path.is_symlink() for path in pair):
            return all(path.is_symlink() for path in pair) and len(set(map(os.readlink, pair))) == 1
        return filecmp.cmp(*pair, shallow=False)

    def _write(self, name: str) -> int:
        """Returns the file's modification time."""
        path = self._folder / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)  # only empty folders and bytecode are left in it
        elif os.path.lexists(path) and not self._is_in_place(name):
            _move_aside(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        shutil.copy2(self._source / name, path, follow_symlinks=False)
        _remove_bytecode(path)
        return path.lstat().st_mtime_ns


def _move_aside(path: Path) -> None:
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
    for parent in Path(name).parents[:-1]:
        with contextlib.suppress(OSError):
            if os.path.realpath(folder / parent) == str(folder / parent):
                (folder / parent).rmdir()
