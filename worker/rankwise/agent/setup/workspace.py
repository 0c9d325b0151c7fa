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
    data_version: str | None = None  # a digest of those that are not Python source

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
    # The folder is never searched for these, since a volume may be mounted inside it.
    paths = _unpack_code(archive, folder) if archive else []
    for name, text in job.files.items():
        with _creating(folder, name) as path:
            path.write_bytes(text.encode())
            path.chmod(0o755 if text.startswith("#!") else 0o644)
        paths.append(path)
    named = {str(path.relative_to(folder)): path for path in paths}
    contents = {name: _describe_content(path) for name, path in named.items()}
    data = sorted(pair for pair in contents.items() if not pair[0].endswith(".py"))
    return Workspace(
        home,
        str(folder),
        str(folder / (job.working_dir or "")),
        hashlib.sha256(archive + repr(job.files).encode()).hexdigest()[:12],
        {name: path.lstat().st_mtime_ns for name, path in named.items()},
        contents,
        hashlib.sha256(ascii(data).encode()).hexdigest()[:12] if archive else None,
    )


def _describe_content(path: Path) -> str:
    if path.is_symlink():
        return f"-> {os.readlink(path)}"
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return f"{path.stat().st_mode:o} {digest.hexdigest()[:16]}"


def _unpack_code(packed: bytes, folder: Path) -> list[Path]:
    """Extracts the archive safely, and returns its files and links.

    `extractall` has no filter in early releases of Python 3.10.
    """
    import tarfile  # imported here to save memory in jobs that upload no code
    import zlib

    bytes_left, paths = MAX_UNPACKED_BYTES, []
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
                if not member.isdir():
                    paths.append(path)
    except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
        raise SetupError(f"the code is not a whole .tar.gz: {error}") from None
    return paths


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
