"""Brings the copies on the volume up to date with the files that the ranks have written."""

import contextlib
import errno
import itertools
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from rankwise.agent.outputs.completeness import Completeness, Ending
from rankwise.agent.outputs.writer import Writer
from rankwise.agent.outputs.written import WrittenFile
from rankwise.protocol.outputs import PARTIAL_PREFIX, earlier_folder, node_folder
from rankwise.protocol.work import PATH_BYTES
from rankwise.text import abridge, count

# To bound memory. Further files are copied too, but their copies count as another pod's.
MAX_REMEMBERED = 100_000
# A partial copy that has not changed for this long is that of a pod that was killed.
_ABANDONED_SECONDS = 3600


class _Version(NamedTuple):
    size: int
    modified: int  # in nanoseconds

    @staticmethod
    def of(status: os.stat_result) -> "_Version":
        return _Version(status.st_size, status.st_mtime_ns)

    def matches(self, status: os.stat_result) -> bool:
        """For a file on the volume, which may keep only whole seconds."""
        return (self.size, self.modified // 10**9) == (status.st_size, status.st_mtime_ns // 10**9)


class _Copy(NamedTuple):
    source: str
    original: _Version
    copy: _Version


class Copier:
    """Remembers the copies that this pod has made, which are all that it may replace or remove.

    Any other file that is in the way is an earlier pod's, and is moved to a folder beside the
    node's. `update` blocks for as long as the volume does.
    """

    def __init__(self, folder: Path, on_progress: Callable[[], None]) -> None:
        self._folder, self._on_progress = folder, on_progress
        self._partial = folder / f"{PARTIAL_PREFIX}{secrets.token_hex(6)}"
        self._writer, self._completeness = Writer(on_progress), Completeness()
        self._copies: dict[tuple[int, str], _Copy] = {}  # by node and name
        self._made_folders: set[Path] = set()
        self._began, self._is_closed = time.time(), False

    def update(self, files: Iterable[tuple[int, WrittenFile]], idle_at: int) -> str | None:
        """Copies each file to its node's folder, and returns what has been left out, if anything.

        `idle_at` is the latest time, in nanoseconds, at which no rank was running.
        """
        self._completeness.begin_round(idle_at)
        self._made_folders.clear()
        self._remove_abandoned()
        failures, first, is_complete = 0, "", True
        for node, file in files:
            if self._is_closed:
                failures, is_complete = 0, False
                break
            try:
                is_complete &= self._update(node, file)
            except OSError as error:
                with contextlib.suppress(OSError):
                    self._partial.unlink()
                if os.path.lexists(file.path):
                    failures += 1
                    first = first or f"{abridge(file.name, PATH_BYTES)}: {error.strerror or error}"
        self._writer.close()
        if failures:
            return f"the output folder lacks {count(failures, 'file')}, such as {first}"
        # Not before: the copy of a checkpoint that the job has deleted may be the only whole one.
        if is_complete:
            self._remove_deleted()
        return None

    def close(self) -> None:
        self._is_closed = True
        self._writer.kill()

    def _update(self, node: int, file: WrittenFile) -> bool:
        """Returns False if the file is too unfinished to have any copy yet."""
        if file.is_outside:
            raise OSError("it is outside the working folder")
        version, known = _Version.of(file.status), self._copies.get((node, file.name))
        if known and known.original == version:
            return True
        can_remember = known or len(self._copies) < MAX_REMEMBERED
        target = self._target(node, file.name)
        if not can_remember and (found := _status(target)) and version.matches(found):
            return True
        if not self._write_partial(file, known.copy.size if known else 0):
            return bool(known)
        copy = _Version.of(self._partial.lstat())
        self._make_folders(node, Path(file.name).parent)
        if (found := _status(target)) and not (known and known.copy.matches(found)):
            if stat.S_ISREG(found.st_mode) and found.st_mtime_ns > file.status.st_ctime_ns:
                target = self._place_aside(node, file.name)  # this pod's successor has been here
            else:
                target.rename(self._place_aside(node, file.name))
        self._partial.replace(target)
        if can_remember:
            self._copies[node, file.name] = _Copy(str(file.path), version, copy)
        return True

    def _write_partial(self, file: WrittenFile, copied_bytes: int) -> bool:
        """Returns False, and leaves nothing, if the file is being written."""
        status, is_link = file.status, stat.S_ISLNK(file.status.st_mode)
        if not is_link and not self._completeness.can_copy(file, copied_bytes):
            return False
        self._folder.mkdir(parents=True, exist_ok=True)
        if is_link:
            self._partial.symlink_to(os.readlink(file.path))
        else:
            _check_room(self._folder, status.st_size)
            ending = Ending.of(file.path, status.st_size)
            self._writer.copy(file.path, self._partial, status.st_size)
            now = file.path.stat()
            has_grown = now.st_size > status.st_size and now.st_ino == status.st_ino
            is_same = _Version.of(now) == _Version.of(status)
            if not (is_same or (has_grown and ending.is_still_in(file.path))):
                self._partial.unlink()
                return False
            with contextlib.suppress(OSError):  # some volumes have no modes
                self._partial.chmod(status.st_mode & 0o777)
        with contextlib.suppress(OSError):
            times = status.st_atime_ns, status.st_mtime_ns
            os.utime(self._partial, ns=times, follow_symlinks=False)
        return True

    def _target(self, node: int, name: str | Path) -> Path:
        return self._folder / node_folder(node) / name

    def _make_folders(self, node: int, name: Path) -> None:
        """An earlier file or link may be in the way. Nothing is ever written through a link."""
        if (folder := self._target(node, name)) in self._made_folders:
            return
        if name.parts:
            self._make_folders(node, name.parent)
            if (found := _status(folder)) and not stat.S_ISDIR(found.st_mode):
                folder.rename(self._place_aside(node, str(name)))
        folder.mkdir(exist_ok=True)
        self._made_folders.add(folder)

    def _place_aside(self, node: int, name: str) -> Path:
        """A path that is free, in a folder beside the node's."""
        for number in itertools.count():
            folder = self._folder / earlier_folder(node, self._began + number)
            parents = (folder / parent for parent in Path(name).parents)
            is_blocked = any(one.is_symlink() or one.is_file() for one in parents)
            if not is_blocked and not _status(folder / name):
                break
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    def _remove_deleted(self) -> None:
        """Follows a job that deletes its old checkpoints, or they would fill the volume."""
        for (node, name), known in list(self._copies.items()):
            self._on_progress()
            with contextlib.suppress(OSError):
                if _status(Path(known.source)):
                    continue
                del self._copies[node, name]
                if known.copy.matches((target := self._target(node, name)).lstat()):
                    target.unlink()
                    for parent in list(Path(name).parents)[:-1]:
                        self._target(node, parent).rmdir()  # fails at the first that holds more

    def _remove_abandoned(self) -> None:
        with contextlib.suppress(OSError):
            for partial in self._folder.glob(f"{PARTIAL_PREFIX}*"):
                if time.time() - partial.lstat().st_ctime > _ABANDONED_SECONDS:
                    partial.unlink()


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _check_room(folder: Path, size: int) -> None:
    """A copy that cannot fit would fill the volume for a while, which the job may write to."""
    volume = os.statvfs(folder)
    if volume.f_blocks and volume.f_bavail * volume.f_frsize < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
