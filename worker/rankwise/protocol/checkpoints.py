"""A job's folder of checkpoints: their names and manifests, and which of them may be deleted.

A checkpoint is whole once it has a manifest. That is written last and deleted first, since some
volumes cannot rename. Until then, a marker in the folder says which job may remove it.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.protocol import codec
from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.snapshots import Checkpoint, Listing, Snapshot
from rankwise.text import one_line

MANIFEST = "rankwise.json"
VERSION = 1
_MAX_LISTED, _MAX_SKIPPED, _PROBLEM_BYTES = 8, 3, 300
_NAME = re.compile(r"step-\d+-attempt-\d+(-call-\d+)?")


@dataclass(frozen=True)
class File:
    size: int
    crc32: int
    rank: int  # which wrote it


@dataclass(frozen=True)
class Manifest:
    """Users keep these for years, so a change that an older worker would misread needs a new
    `VERSION`, and every later worker must still read the old one."""

    version: int
    job: str  # its UID
    snapshot: Snapshot
    format: str
    world_size: int
    time: str
    files: dict[str, File] = field(default_factory=dict)  # by path within the folder
    is_in_doubt: bool = False  # there were signs that training had diverged


@dataclass(frozen=True)
class _Version:
    version: int


def name_of(snapshot: Snapshot, attempt: int) -> str:
    """`attempt` is the one that writes it, so that it never writes into an earlier one's folder."""
    call = f"-call-{snapshot.call}" if snapshot.call else ""
    return f"step-{snapshot.step}-attempt-{attempt}{call}"


def marker(folder: Path, job: str) -> Path:
    return folder / f"unfinished-{job}"


def read_manifest(folder: Path) -> Manifest:
    """Raises FileNotFoundError if there is none, and ValueError if it cannot be understood."""
    data = (folder / MANIFEST).read_bytes()
    try:
        if (version := codec.loads(_Version, data).version) == VERSION:
            return codec.loads(Manifest, data)
    except ValueError:
        raise ValueError(f"its {MANIFEST} is damaged") from None
    raise ValueError(f"it has format version {version}, and this Rankwise reads only {VERSION}")


def list_checkpoints(config: CheckpointConfig, job: str) -> Listing:
    """The job's own checkpoints, and those that it was told to start from."""
    skipped: list[str] = []
    try:
        own = _newest_first(config.folder, skipped, job) if config.folder else []
        is_needed = not own and config.start_from
        given = _newest_first(config.start_from, skipped) if config.start_from and is_needed else []
    except OSError as error:
        return Listing(problem=one_line(str(error), _PROBLEM_BYTES))
    return Listing(
        tuple(own[:_MAX_LISTED]),
        tuple(given[:_MAX_LISTED]),
        tuple(one_line(text, _PROBLEM_BYTES) for text in skipped[:_MAX_SKIPPED]),
    )


def prune(newest: Path, job: str, keep: int, rejected: Collection[str]) -> None:
    """Deletes the job's unfinished checkpoints, and its whole ones beyond the newest `keep`.

    One that is further in training than the newest stays. The job has gone back or started over
    since, and that checkpoint may be the only copy of the work. One that somebody has renamed or
    copied stays too, and so does the newest that is not in doubt.
    """
    whole, kept = _newest_first(str(newest.parent), [], job), 0
    latest, has_good = read_manifest(newest).snapshot, False
    for checkpoint in whole:
        snapshot, folder = checkpoint.snapshot, Path(checkpoint.folder)
        is_further = (snapshot.call, snapshot.step) > (latest.call, latest.step)
        if is_further or not _NAME.fullmatch(folder.name):
            continue
        is_good = checkpoint.folder not in rejected and not read_manifest(folder).is_in_doubt
        is_last_good, has_good = is_good and not has_good, has_good or is_good
        if kept < keep or is_last_good:
            kept += checkpoint.folder not in rejected
        elif not folder.is_symlink():
            marker(folder, job).touch()
            (folder / MANIFEST).unlink()
    for folder in newest.parent.iterdir():
        remove_unfinished(folder, job)


def remove_unfinished(folder: Path, job: str) -> None:
    if marker(folder, job).exists() and not (folder / MANIFEST).exists():
        shutil.rmtree(folder, ignore_errors=True)


def _newest_first(parent: str, skipped: list[str], job: str | None = None) -> list[Checkpoint]:
    """With `job`, only that job's. Adds to `skipped` why each of the others is left out."""
    found = []
    for folder in _candidates(Path(parent)):
        try:
            manifest = read_manifest(folder)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except ValueError as error:
            if not (job and marker(folder, job).exists()):  # or a kill has cut the manifest short
                skipped.append(f"{folder} cannot be used: {error}")
            continue
        if job in (None, manifest.job):
            found.append(Checkpoint(str(folder), manifest.snapshot))
        else:
            skipped.append(f"{folder} is another job's; name it in checkpoint.from to start there")
    return sorted(found, key=lambda checkpoint: checkpoint.snapshot.key, reverse=True)


def _candidates(parent: Path) -> Iterator[Path]:
    """The folder itself, since `from` may name a single checkpoint, and all that is in it."""
    yield parent
    with contextlib.suppress(FileNotFoundError):
        yield from (parent / name for name in sorted(os.listdir(parent)))
