"""Unpacks the job's code and files, and chooses the folder that ranks start in."""

import contextlib
import hashlib
import io
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.errors import SetupError
from rankwise.protocol.config import MAX_UNPACKED_BYTES, WORK_FOLDER, JobConfig


@dataclass(frozen=True)
class Workspace:
    """The folders that a node's ranks use."""

    scratch: Path  # for the files that the agent and the ranks pass to each other
    files: str | None = None  # where the job's code and files were unpacked, if it has any
    folder: str | None = None  # the ranks' working folder; None to keep the agent's
    version: str | None = None  # a digest of the code and files as they were shipped
    # The modification time of each of those, by relative path. Any other file is the job's own.
    shipped: dict[str, int] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)  # a digest of each, as it was shipped

    @property
    def existing_folder(self) -> str | None:
        """The folder to run `prepare` in, which may be what creates the working folder."""
        return self.folder if self.folder and os.path.isdir(self.folder) else self.files


def unpack(job: JobConfig, home: Path, archive: bytes = b"") -> Workspace:
    """Writes the job's files under `home`, over its code, if it has that `.tar.gz`."""
    if not job.files and not archive:
        return Workspace(home, folder=job.working_dir)
    folder = (home / WORK_FOLDER).resolve()
    folder.mkdir(exist_ok=True)
    if archive:
        _unpack_code(archive, folder)
    for name, text in job.files.items():
        with _creating(folder, name) as path:
            path.write_bytes(text.encode())
            path.chmod(0o755 if text.startswith("#!") else 0o644)
    version = hashlib.sha256(archive + repr(job.files).encode()).hexdigest()[:12]
    working_folder = str(folder / (job.working_dir or ""))
    shipped = modification_times(folder)
    contents = {name: _describe_content(folder / name) for name in shipped}
    return Workspace(home, str(folder), working_folder, version, shipped, contents)


def modification_times(folder: Path) -> dict[str, int]:
    """For each file and link below the folder, by relative path, in nanoseconds."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {str(path.relative_to(folder)): path.lstat().st_mtime_ns for path in paths}


def _describe_content(path: Path) -> str:
    if path.is_symlink():
        return f"-> {os.readlink(path)}"
    return f"{path.stat().st_mode:o} {hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"


def _unpack_code(packed: bytes, folder: Path) -> None:
    """Extracts the archive safely. `extractall` has no filter in early releases of Python 3.10."""
    import tarfile  # imported here to save memory in jobs that upload no code
    import zlib

    bytes_left = MAX_UNPACKED_BYTES
    try:
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:gz") as archive:
            for member in archive:
                if (bytes_left := bytes_left - member.size) < 0:
                    raise SetupError(f"the code is over {MAX_UNPACKED_BYTES >> 20} MiB unpacked")
                if member.isdir() and Path(member.name) == Path():
                    continue
                with _creating(folder, member.name) as path:
                    if member.isdir():
                        path.mkdir(exist_ok=True)
                    elif member.issym():
                        path.symlink_to(member.linkname)
                    elif member.isfile() and (content := archive.extractfile(member)):
                        with path.open("wb") as file:
                            shutil.copyfileobj(content, file)
                        path.chmod(0o755 if member.mode & 0o100 else 0o644)
                    else:
                        raise SetupError(f"{member.name!r} in the code is no file, folder or link")
    except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
        raise SetupError(f"the code is not a whole .tar.gz: {error}") from None


@contextlib.contextmanager
def _creating(folder: Path, name: str) -> Iterator[Path]:
    """Yields the path at which to create `name`, and turns write errors into a `SetupError`.

    A link may point anywhere, such as to a volume, but nothing is written outside `folder`.
    """
    path = Path(os.path.realpath(folder / name))
    if folder not in path.parents:
        raise SetupError(f"the file {name!r} would be outside the work folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise SetupError(f"cannot write the file {name!r}: {error.strerror or error}") from None
