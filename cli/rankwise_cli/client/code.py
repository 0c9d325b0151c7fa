"""Packs a folder of code for `spec.code`."""

import io
import os
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from rankwise.protocol.config import MAX_UNPACKED_BYTES
from rankwise_cli.errors import InputError
from rankwise_operator.api.spec import CODE_PART_BYTES, MAX_CODE_PARTS

MAX_PACKED_BYTES = MAX_CODE_PARTS * CODE_PART_BYTES
MAX_FILES = 50_000

_CLUTTER = GitIgnoreSpec.from_lines([".git", "__pycache__/"])
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_PRIVATE = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks"),
        *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", ".ssh/", ".aws/", ".kube/", ".gnupg/"),
        *(".netrc", ".pypirc", ".npmrc", ".git-credentials", "kubeconfig", "*.kubeconfig"),
    ]
)
# A PEM private key, also with its newlines escaped, as in a cloud service account's JSON file.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)+[\w+/:, -]{20}")
_KEY_FILE_BYTES = 32 * 1024

_Rules = Sequence[tuple[Path, GitIgnoreSpec]]  # with the folder of each; later ones win


@dataclass(frozen=True)
class Archive:
    """A folder packed as a `.tar.gz`, with the relative paths of the files in it."""

    data: bytes
    files: tuple[str, ...]
    withheld: tuple[str, ...]  # files left out because they seem to hold credentials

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
    root = Path(folder).resolve()
    try:
        excluded = [(root, _CLUTTER), (root, _parse(exclude, "--exclude"))]
        files = _at_most(_walk(root, _rules_above(root), excluded), root)
        asked = {path for pattern in include for path in _matches(root, pattern)}
        for path in filter(_is_folder, asked):
            files |= _at_most(_walk(path, None, [(root, _CLUTTER)]), root)
        asked = {path for path in asked if not _is_folder(path)}
        withheld = {path for path in files - asked if _is_private(path, root)}
        sizes = {
            str(path.relative_to(root)): path.lstat().st_size for path in (files | asked) - withheld
        }
        names = (str(path.relative_to(root)) for path in withheld)
        return Archive(_compress(root, sizes), tuple(sorted(sizes)), tuple(sorted(names)))
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename} ({error.strerror}); leave it out with --exclude"
        ) from None


def _parse(lines: Iterable[str], source: object) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error) as error:
        raise InputError(f"{source}: {error}") from None


def _read_rules(folder: Path, name: str = ".gitignore") -> _Rules:
    if not (file := folder / name).is_file():
        return []
    return [(folder, _parse(file.read_text("utf-8-sig", "surrogateescape").splitlines(), file))]


def _rules_above(root: Path) -> _Rules:
    """The ignore rules that the folder inherits from the git repository around it.

    There are none if those rules ignore the folder itself, since it would then ship nothing.
    """
    if not (
        top := next(
            (parent for parent in (root, *root.parents) if (parent / ".git").exists()), None
        )
    ):
        return []
    folders = [parent for parent in reversed(root.parents) if parent.is_relative_to(top)]
    rules = [*_read_rules(top, ".git/info/exclude")]
    rules += [rule for parent in folders for rule in _read_rules(parent)]
    return [] if root != top and _is_ignored(root, True, rules) else rules


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        name = str(path).removeprefix(str(folder)).lstrip("/") + "/" * is_folder
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


def _walk(folder: Path, inherited: _Rules | None, excluded: _Rules) -> Iterator[Path]:
    """Yields the files and links to ship. If `inherited` is None, no .gitignore applies."""
    rules = None if inherited is None else [*inherited, *_read_rules(folder)]
    for path in folder.iterdir():
        is_folder = _is_folder(path)
        if _is_ignored(path, is_folder, [*(rules or []), *excluded]):
            continue
        if is_folder and not any((path / mark).exists() for mark in _ENVIRONMENT_MARKS):
            yield from _walk(path, rules, excluded)
        elif path.is_symlink() or path.is_file():
            yield path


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
    if _PRIVATE.match_file(path.relative_to(root)):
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
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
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
