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
# Also as a cloud's service account keeps one, in JSON.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)+[\w+/:, -]{20}")
_KEY_FILE_BYTES = 32 * 1024

_Rules = Sequence[tuple[Path, GitIgnoreSpec]]  # each with its folder, the weakest first


@dataclass(frozen=True)
class Archive:
    data: bytes
    files: tuple[str, ...]
    withheld: tuple[str, ...]  # as secret

    def parts(self) -> list[bytes]:
        starts = range(0, len(self.data), CODE_PART_BYTES)
        return [self.data[start : start + CODE_PART_BYTES] for start in starts]


def pack(
    folder: str | Path = ".", include: Iterable[str] = (), exclude: Iterable[str] = ()
) -> Archive:
    """`include` has paths or globs to ship although ignored, and `exclude` .gitignore lines."""
    root = Path(folder).resolve()
    try:
        excluded = [(root, _CLUTTER), (root, _parse(exclude, "--exclude"))]
        files = _at_most(_walk(root, _rules_above(root), excluded), root)
        asked = {it for pattern in include for it in _matches(root, pattern)}
        for path in filter(_is_folder, asked):
            files |= _at_most(_walk(path, None, [(root, _CLUTTER)]), root)
        asked = {it for it in asked if not _is_folder(it)}
        withheld = {it for it in files - asked if _is_private(it, root)}
        sizes = {str(it.relative_to(root)): it.lstat().st_size for it in (files | asked) - withheld}
        names = (str(it.relative_to(root)) for it in withheld)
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
    """Those of the repository that the folder is part of."""
    if not (top := next((it for it in (root, *root.parents) if (it / ".git").exists()), None)):
        return []
    folders = [it for it in reversed(root.parents) if it.is_relative_to(top)]
    rules = [*_read_rules(top, ".git/info/exclude")]
    rules += [rule for it in folders for rule in _read_rules(it)]
    return [] if root != top and _is_ignored(root, True, rules) else rules


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        name = str(path).removeprefix(str(folder)).lstrip("/") + "/" * is_folder
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


def _walk(folder: Path, inherited: _Rules | None, excluded: _Rules) -> Iterator[Path]:
    """Files and links. Without `inherited`, no .gitignore counts."""
    rules = None if inherited is None else [*inherited, *_read_rules(folder)]
    for path in folder.iterdir():
        is_folder = _is_folder(path)
        if _is_ignored(path, is_folder, [*(rules or []), *excluded]):
            continue
        if is_folder and not any((path / it).exists() for it in _ENVIRONMENT_MARKS):
            yield from _walk(path, rules, excluded)
        elif path.is_symlink() or path.is_file():
            yield path


def _matches(root: Path, pattern: str) -> list[Path]:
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
    if _PRIVATE.match_file(path.relative_to(root)):
        return True
    is_small = not path.is_symlink() and path.stat().st_size <= _KEY_FILE_BYTES
    return is_small and bool(_PRIVATE_KEY.search(path.read_bytes()))


class _Bounded(io.BytesIO):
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
