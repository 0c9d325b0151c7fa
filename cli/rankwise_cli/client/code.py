"""Packs a folder of code for `spec.code`."""

import contextlib
import gzip
import io
import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.protocol.config import MAX_UNPACKED_BYTES
from rankwise.protocol.revisions import digest
from rankwise_cli.client.gitignore import GitRules
from rankwise_cli.client.ignore_patterns import Patterns, is_malformed
from rankwise_cli.errors import InputError
from rankwise_operator.api.spec import CODE_PART_BYTES, MAX_CODE_PARTS

MAX_PACKED_BYTES = MAX_CODE_PARTS * CODE_PART_BYTES
MAX_FILES = 50_000

_CLUTTER = Patterns([".git", "__pycache__/"])
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_TEMPLATES = ("example", "sample", "template", "dist")
_TEMPLATE_FORMS = (".env.{}", ".env.*.{}", "{}.env", ".{}.env")
_PRIVATE = Patterns(
    [
        *(".env", ".env.*", "*.env", ".envrc", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks"),
        *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", ".ssh/", ".aws/", ".kube/", ".gnupg/"),
        *(".netrc", ".pypirc", ".npmrc", ".git-credentials", "kubeconfig", "*.kubeconfig"),
        # These list a project's variables, without their real values.
        *(f"!{form.format(word)}" for word in _TEMPLATES for form in _TEMPLATE_FORMS),
    ]
)
# A PEM private key, also with its newlines escaped, as in a cloud service account's JSON file.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)+[\w+/:, -]{20}")
_KEY_FILE_BYTES = 32 * 1024


@dataclass(frozen=True)
class Archive:
    """A folder packed as a `.tar.gz`, with the relative paths of the files in it."""

    data: bytes
    files: tuple[str, ...]
    withheld: tuple[str, ...]  # files left out because they seem to hold credentials
    ignored: tuple[str, ...] = ()  # the other files left out, and the folders, which end in a slash
    include: tuple[str, ...] = ()  # the arguments that it was packed with
    exclude: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        """The same whenever the same files are packed."""
        return digest(self.data)

    def parts(self) -> list[bytes]:
        """The data in pieces that each fit into one Secret."""
        starts = range(0, len(self.data), CODE_PART_BYTES)
        return [self.data[start : start + CODE_PART_BYTES] for start in starts]


def pack(
    folder: str | Path = ".", include: Iterable[str] = (), exclude: Iterable[str] = ()
) -> Archive:
    """Packs a folder, without what git ignores, virtual environments and credentials.

    `include` has paths or globs to ship anyway. `exclude` has more lines in .gitignore's syntax.
    """
    root, listed = Path(folder).resolve(), list_files(folder, include, exclude)
    with _reading():
        sizes = {name: (root / name).lstat().st_size for name in listed.files}
        return replace(listed, data=_compress(root, sizes))


def list_files(folder: str | Path, include: Iterable[str], exclude: Iterable[str]) -> Archive:
    """What `pack` would return, but without the data."""
    root, include, exclude = Path(folder).resolve(), tuple(include), tuple(exclude)
    with _reading():
        walk = _Walk(root, _excluded(exclude))
        files = _at_most(walk.files(root, GitRules.at(root)), root)
        asked = {path for pattern in include for path in _matches(root, pattern)}
        folders = set(filter(_is_folder, asked))
        for path in folders:
            files |= _at_most(_Walk(root, Patterns([])).files(path, None), root)
        asked -= folders
        withheld = {path for path in files - asked if _is_private(path, root)}
        shipped = {str(path.relative_to(root)) for path in (files | asked) - withheld}
        names = (str(path.relative_to(root)) for path in withheld)
        included = {f"{path.relative_to(root)}/" for path in folders}
        ignored = (
            name
            for name in walk.ignored
            if name not in shipped and not name.startswith(tuple(included))
        )
        return Archive(
            b"",
            tuple(sorted(shipped)),
            tuple(sorted(names)),
            tuple(sorted(ignored)),
            include,
            exclude,
        )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename} ({error.strerror}); leave it out with --exclude"
        ) from None


def _excluded(patterns: Iterable[str]) -> Patterns:
    """Reads `--exclude`. A pattern that silently matched nothing would ship what it names."""
    lines = []
    for pattern in patterns:
        line = re.sub(r"^(!?)\./", r"\1/", pattern)  # git has no `./`, but shells complete to it
        if is_malformed(line):
            raise InputError(
                f"--exclude {pattern} is not a valid pattern; write it as in .gitignore, "
                "with / between folders and a backslash before a literal ["
            )
        lines.append(line)
    return Patterns(lines)


class _Walk:
    """Finds the files to ship below `root`, and notes in `ignored` what the rules leave out."""

    def __init__(self, root: Path, excluded: Patterns) -> None:
        self.ignored: list[str] = []
        self._root, self._excluded = root, excluded

    def files(self, folder: Path, rules: GitRules | None) -> Iterator[Path]:
        """Yields the files and links. If `rules` is None, no .gitignore applies."""
        for path in folder.iterdir():
            name, is_folder = str(path.relative_to(self._root)), _is_folder(path)
            if _CLUTTER.ignores(name, is_folder) or (is_folder and _is_environment(path)):
                continue
            if (is_ignored := self._excluded.ignores(name, is_folder)) is None:
                is_ignored = rules is not None and rules.ignores(path, is_folder)
            if is_ignored:
                self.ignored += _folder_entries(path, name) if is_folder else [name]
            elif is_folder:
                yield from self.files(path, rules and rules.inside(path))
            elif path.is_symlink() or path.is_file():
                yield path


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)


def _folder_entries(folder: Path, name: str) -> list[str]:
    """An ignored folder's entry, and one more if it is a package that an import could miss."""
    is_package = os.path.exists(folder / "__init__.py")
    return [f"{name}/", *([f"{name}/__init__.py"] if is_package else [])]


def _matches(root: Path, pattern: str) -> list[Path]:
    """The paths that an `--include` names. Refuses one that lies outside the folder."""
    relative = os.path.relpath(root / pattern, root)
    if relative == "." or relative.split("/")[0] == "..":
        raise InputError(f"--include: {pattern} is not inside {root}; name something that is")
    found = [root / relative] if os.path.lexists(root / relative) else list(root.glob(relative))
    if not found:
        raise InputError(f"--include: nothing in {root} matches {pattern}; check its spelling")
    for path in found:
        if path.parent.resolve() != path.parent:
            raise InputError(f"--include: {pattern} lies behind a link; copy it into the folder")
    return found


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _at_most(paths: Iterable[Path], root: Path) -> set[Path]:
    """Collects the paths, and raises as soon as there are more than `MAX_FILES`."""
    found = set()
    for path in paths:
        found.add(path)
        if len(found) > MAX_FILES:
            raise InputError(
                f"{root} holds over {MAX_FILES:,} files, such as {path.relative_to(root)}; "
                "leave data out with .gitignore or --exclude"
            )
    return found


def _is_private(path: Path, root: Path) -> bool:
    """Whether a file's name or content suggests that it holds credentials."""
    *folders, name = path.relative_to(root).parts
    if _PRIVATE.ignores(name, False) or any(_PRIVATE.ignores(folder, True) for folder in folders):
        return True
    is_small = not path.is_symlink() and path.stat().st_size <= _KEY_FILE_BYTES
    return is_small and bool(_PRIVATE_KEY.search(path.read_bytes()))


class _Bounded(io.BytesIO):
    """A buffer that raises `OverflowError` once, on the write that takes it past the limit."""

    def write(self, data: object) -> int:
        written = super().write(data)  # type: ignore[arg-type]
        if self.tell() - written <= MAX_PACKED_BYTES < self.tell():
            raise OverflowError
        return written


def _compress(root: Path, sizes: dict[str, int]) -> bytes:
    if sum(sizes.values()) > MAX_UNPACKED_BYTES:
        raise _too_large(sizes, f"{MAX_UNPACKED_BYTES >> 20} MiB unpacked")
    packed = _Bounded()
    try:
        with (
            gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as archive,
        ):
            for name in sorted(sizes):
                member, path = tarfile.TarInfo(name), root / name
                if path.is_symlink():
                    member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
                    archive.addfile(member)
                else:
                    content = path.read_bytes()
                    member.size, member.mode = len(content), path.stat().st_mode & 0o777
                    archive.addfile(member, io.BytesIO(content))
    except OverflowError:
        raise _too_large(sizes, f"{MAX_PACKED_BYTES >> 20} MiB packed") from None
    return packed.getvalue()


def _too_large(sizes: dict[str, int], limit: str) -> InputError:
    largest = sorted(sizes, key=lambda name: -sizes[name])[:10]
    return InputError(
        f"the folder is over {limit}; leave out some of its largest files with .gitignore or "
        "--exclude, and keep data on a --volume:",
        *(f"{sizes[name] / 2**20:9.1f} MiB  {name}" for name in largest),
    )
