"""Copies a file or a folder as a tar stream. The CLI and the pod each run one end.

The stream's first member is `top`, which stands for the source, and all others are below that.
The end that unpacks does not trust the stream.
"""

import contextlib
import filecmp
import hashlib
import itertools
import json
import os
import posixpath
import secrets
import shutil
import stat
import sys
import tarfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO

TOP = "top"
MISSING = 66  # the exit code if there is nothing to send
_BLOCK_BYTES = 2**20

Note = Callable[[str], object]


class Refused(Exception):
    """The copy would write outside its target, or destroy something other than a file."""


def walk(path: Path, name: str = TOP) -> Iterator[tuple[Path, str]]:
    """The source and all that is below it, with their names in the stream. No link is followed."""
    yield path, name
    if path.is_dir() and not path.is_symlink():
        with contextlib.suppress(FileNotFoundError):  # a job may delete it meanwhile
            for child in sorted(path.iterdir()):
                yield from walk(child, f"{name}/{child.name}")


def pack(source: Path, stream: IO[bytes], note: Note, only: Collection[str] | None = None) -> None:
    """Writes the source to the stream, or `only` these members. It may itself be a link."""
    with tarfile.open(fileobj=stream, mode="w|") as archive:
        for path, name in walk(source.resolve(strict=True)):
            if only is not None and name not in only and name != TOP:
                continue
            try:
                _add(archive, path, name, note)
            except FileNotFoundError:
                note(f"left out {path}, which was deleted during the copy")


def _add(archive: tarfile.TarFile, path: Path, name: str, note: Note) -> None:
    member, kind = tarfile.TarInfo(name), path.lstat().st_mode
    if stat.S_ISREG(kind):
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            member.size, member.mode = before.st_size, before.st_mode & 0o777
            try:
                archive.addfile(member, file)
            except OSError:
                if os.fstat(file.fileno()).st_mtime_ns == before.st_mtime_ns:
                    raise
                raise Refused(f"{path} was rewritten during the copy; try again") from None
            if os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
                note(f"{path} changed during the copy")
    elif stat.S_ISDIR(kind):
        member.type = tarfile.DIRTYPE
        archive.addfile(member)
    elif stat.S_ISLNK(kind):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        archive.addfile(member)
    elif name == TOP:
        raise Refused(f"{path} is neither a file nor a folder")
    else:
        note(f"left out {path}, which is no file, folder or link")


def target_of(destination: str, source: str) -> Path:
    """Where a copy goes, as for `cp -r`: into a folder that exists, or else to that name.

    Links in `destination` are followed, since the user has named them.
    """
    name = posixpath.basename(source.rstrip("/"))
    is_folder = destination.endswith("/") or os.path.isdir(destination)
    place = Path(os.path.realpath(destination))
    return place / name if is_folder and name not in ("", ".", "..") else place


def unpack(stream: IO[bytes], target: Path, note: Note, keep_old: bool = False) -> tuple[int, int]:
    """Writes the stream's `top` to `target`, and returns the number of files and of bytes.

    A file is replaced only by a whole one. With `keep_old`, one that differs is first renamed.
    """
    files = size = 0
    folders: set[tuple[str, ...]] = {()}  # those that the stream has had, and that are no links
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            parts = tuple(member.name.split("/"))
            is_odd = parts[0] != TOP or not {"", ".", ".."}.isdisjoint(parts)
            if is_odd or parts[:-1] not in folders:
                raise Refused(f"refused {member.name!r}, which would be outside {target}")
            path = target.joinpath(*parts[1:])
            path.parent.mkdir(parents=True, exist_ok=True)
            _check_place(path, member.isdir())
            if member.isdir():
                path.mkdir(exist_ok=True)
                folders.add(parts)
            elif member.issym() and _stays_inside(member.linkname, len(parts) - 2):
                with _replacing(path, keep_old, note) as new:
                    new.symlink_to(member.linkname)
            elif member.issym():
                note(f"left out the link {path}, since {member.linkname} may be outside the copy")
            elif member.isreg() and (content := archive.extractfile(member)):
                with _replacing(path, keep_old, note) as new:
                    _write(content, new, member.mode, is_replacement=path.exists())
                files, size = files + 1, size + member.size
            else:
                raise Refused(f"refused {member.name!r}, which is no file, folder or link")
    return files, size


def _check_place(path: Path, is_for_folder: bool) -> None:
    if not os.path.lexists(path):
        return
    kind = path.lstat().st_mode
    if is_for_folder and stat.S_ISLNK(kind):
        raise Refused(f"{path} is a link, which a copy never follows; name it as the destination")
    if not (stat.S_ISDIR(kind) if is_for_folder else stat.S_ISREG(kind) or stat.S_ISLNK(kind)):
        wanted = "folder" if is_for_folder else "file"
        raise Refused(f"{path} exists and is not a {wanted}; move it, or copy to another name")


def _stays_inside(link: str, depth: int) -> bool:
    """Whether a link, in a folder this deep inside the target, points into the target.

    A `..` after a name could go anywhere, since that name may be a link too.
    """
    parts = Path(link).parts
    ups = parts.count("..")
    return not link.startswith("/") and ups <= depth and ".." not in parts[ups:]


def _write(content: IO[bytes], path: Path, mode: int, is_replacement: bool) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(path, flags, mode & 0o777 | 0o600), "wb") as file:
        shutil.copyfileobj(content, file, 2**16)
        if is_replacement:
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def _replacing(path: Path, keep_old: bool, note: Note) -> Iterator[Path]:
    """Yields a name to write to, which becomes `path` only if the block succeeds."""
    new = path.with_name(f".rankwise-cp-{secrets.token_hex(4)}")
    try:
        yield new
        if keep_old and os.path.lexists(path) and not _are_equal(path, new):
            backups = (Path(f"{path}.~{number}~") for number in itertools.count(1))
            backup = next(name for name in backups if not os.path.lexists(name))
            path.rename(backup)
            note(f"kept the earlier {path} as {backup.name}")
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def _are_equal(one: Path, other: Path) -> bool:
    if one.is_symlink() and other.is_symlink():
        return os.readlink(one) == os.readlink(other)
    return not (one.is_symlink() or other.is_symlink()) and filecmp.cmp(one, other, shallow=False)


def digests(source: Path) -> dict[str, str | None]:
    """For each member that `pack` would write, a digest of its content, or None for a folder."""
    found: dict[str, str | None] = {}
    for path, name in walk(source.resolve(strict=True)):
        if path.is_symlink():
            found[name] = f"link to {os.readlink(path)}"
        elif path.is_dir():
            found[name] = None
        elif path.is_file():
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    digest.update(block)
            found[name] = digest.hexdigest()
    return found


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error)


def main() -> None:
    """The pod's end. It reads a request, and begins its answer with a line of JSON."""
    request = json.loads(sys.stdin.buffer.readline())
    output = sys.stdout.buffer

    def note(text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def answer(value: object) -> None:
        print(json.dumps(value), flush=True)

    def wait_for_reader() -> None:
        """The container runtime may drop output that is still on its way when a program exits."""
        output.flush()
        sys.stdin.buffer.read(1)

    try:
        if request["action"] == "unpack":
            target = target_of(request["destination"], request["source"])
            answer([str(target), *unpack(sys.stdin.buffer, target, note)])
        elif not (source := next(filter(os.path.exists, request["sources"]), None)):
            sys.exit(MISSING)
        elif request["action"] == "digests":
            answer(digests(Path(source)))
            wait_for_reader()
        else:
            answer(source)
            only = request["only"]
            pack(Path(source), output, note, None if only is None else set(only))
            wait_for_reader()
    except (OSError, tarfile.TarError, Refused) as error:
        sys.exit(describe(error))


if __name__ == "__main__":
    main()
