"""Finds the files that a job's ranks have written to their working folder."""

import collections
import contextlib
import os
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwise.agent.setup.workspace import Workspace
from rankwise.machine import volumes

# Tools make these again when they are missing.
_CACHES = frozenset({"__pycache__", ".cache", ".nv", ".triton"})
_UNFINISHED_SAVE = ".rankwise-"
_MARKS_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
# For an image that names no working folder, so that ranks start in the root.
_SYSTEM_FOLDERS = frozenset(
    f"/{name}" for name in ("dev", "etc", "home", "opt", "proc", "root", "run", "sys", "tmp")
) | {"/usr", "/var"}


@dataclass(frozen=True)
class WrittenFile:
    """A regular file or a symbolic link."""

    path: Path
    name: str  # relative to the working folder
    status: os.stat_result

    @property
    def is_outside(self) -> bool:
        """Whether it is beside the working folder, among the job's code."""
        return self.name.startswith("../")


def find(
    workspace: Workspace,
    since: int,
    is_in_pod: bool,
    skipped: Collection[str] = (),
    on_progress: Callable[[], None] = lambda: None,
) -> Iterator[WrittenFile]:
    """Yields the files that have changed since this time in nanoseconds, and would not last.

    The image's own files are older, and so are those that `prepare` made. The time that counts is
    that of the last change of status, which unlike the modification time no program can set back.
    """
    folder = os.path.realpath(workspace.folder or ".")
    code = workspace.files
    roots = [code] if code else []
    is_with_code = code and Path(folder).is_relative_to(code)
    if is_in_pod and not is_with_code and volumes.dies_with_pod(folder):
        roots.insert(0, folder)
    # A mount below the folder is a volume, or holds what Kubernetes has put there, like a Secret.
    ignored = {*skipped, *roots, *_SYSTEM_FOLDERS, *volumes.mount_points()}
    for root in roots:
        if is_in_pod and not volumes.dies_with_pod(root):
            continue
        for path, status in _walk(root, ignored, on_progress):
            if status.st_ctime_ns < since:
                continue
            shipped = workspace.shipped.get(os.path.relpath(path, root)) if root == code else None
            if status.st_mtime_ns != shipped:
                yield WrittenFile(Path(path), os.path.relpath(path, folder), status)


def open_for_writing() -> set[Path]:
    """The files that some process has open for writing. Only Linux says."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError), os.scandir(process / "fd") as descriptors:
            for link in descriptors:
                with contextlib.suppress(OSError):
                    if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        found.add(Path(os.readlink(link)))
    return found


def _walk(
    root: str, ignored: Collection[str], on_progress: Callable[[], None]
) -> Iterator[tuple[str, os.stat_result]]:
    """Goes level by level, so that a model at the top does not wait behind an unpacked dataset."""
    folders = collections.deque([root])
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                on_progress()
                if entry.path in ignored:
                    continue
                try:
                    status = entry.stat(follow_symlinks=False)
                except OSError:  # the job has just removed it
                    continue
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    yield entry.path, status
                elif stat.S_ISDIR(status.st_mode) and not _is_disposable(entry):
                    folders.append(entry.path)


def _is_disposable(folder: "os.DirEntry[str]") -> bool:
    if folder.name in _CACHES or folder.name.startswith(_UNFINISHED_SAVE):
        return True
    return any(os.path.exists(os.path.join(folder, mark)) for mark in _MARKS_OF_ENVIRONMENTS)
