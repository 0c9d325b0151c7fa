"""A rank's part in writing a checkpoint whole or not at all, and in testing one before it is read.

Each rank writes its files and then a receipt with their checksums. Rank 0 gathers the receipts from
the volume, which proves that the nodes share it, and turns them into the manifest.
"""

import contextlib
import os
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rankwise.protocol import checkpoints, codec
from rankwise.protocol.checkpoints import MANIFEST, VERSION, File, Manifest
from rankwise.protocol.sessions import Place
from rankwise.protocol.snapshots import Write
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS
from rankwise.protocol.verdict import timestamp
from rankwise.resume.contents import Contents
from rankwise.resume.divergence import is_in_doubt
from rankwise.resume.formats import Format

# On NFS, another machine's new file may not show for some time.
VISIBLE_SECONDS = 4 * DEFAULT_LEASE_SECONDS
_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class _Receipt:
    files: dict[str, File]
    is_in_doubt: bool = False


def write_part(write: Write, job: str, kind: Format, contents: Contents, place: Place) -> None:
    folder = Path(write.folder)
    folder.mkdir(parents=True, exist_ok=True)
    checkpoints.marker(folder, job).touch()
    files = _flush(folder, kind.write(folder, contents, place), place.rank)
    receipt = _Receipt(files, is_in_doubt(contents))
    _write_durably(_receipt(folder, place.rank), codec.dumps(receipt))


def finish(write: Write, job: str, kind: Format, world_size: int, keep: int) -> None:
    """Makes the checkpoint whole, and deletes old ones. Only rank 0 calls it."""
    folder, files = Path(write.folder), {}
    deadline = time.monotonic() + VISIBLE_SECONDS
    receipts = [_await_receipt(folder, rank, deadline) for rank in range(world_size)]
    for receipt in receipts:
        files.update(receipt.files)
    files.update(_flush(folder, kind.finish(folder, world_size), 0))
    doubt = any(receipt.is_in_doubt for receipt in receipts)
    manifest = Manifest(
        VERSION, job, write.snapshot, kind.name, world_size, timestamp(), files, doubt
    )
    _write_durably(folder / MANIFEST, codec.dumps(manifest))
    with contextlib.suppress(OSError):  # not every volume can flush a folder
        _flush_folder(folder)
    with contextlib.suppress(OSError):  # the checkpoint is whole, and the next one tries again
        checkpoints.marker(folder, job).unlink()
        for rank in range(world_size):
            _receipt(folder, rank).unlink()
        checkpoints.prune(folder, job, keep, write.rejected)


def find_damage(folder: Path, manifest: Manifest, place: Place | None) -> str | None:
    """Tests all files, or one rank's share of them, so that the job as a whole reads each once."""
    for name, file in manifest.files.items():
        if not place or file.rank % place.world_size == place.rank:
            try:
                if _describe(folder / name, file.rank) != file:
                    return f"{name} is not as it was written"
            except FileNotFoundError:
                return f"{name} is missing"
    return None


def _receipt(folder: Path, rank: int) -> Path:
    return folder / f"written-{rank}.json"


def _await_receipt(folder: Path, rank: int, deadline: float) -> _Receipt:
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return codec.loads(_Receipt, _receipt(folder, rank).read_bytes())
        time.sleep(0.2)
        os.listdir(folder)  # makes an NFS client look again
    raise OSError(
        f"rank 0 cannot see the files that rank {rank} has written, so the nodes do not share that "
        "folder; put it on a volume that all of them mount, such as a ReadWriteMany claim"
    )


def _flush(folder: Path, names: Iterable[str], rank: int) -> dict[str, File]:
    files = {}
    for name in names:
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())
        files[name] = _describe(folder / name, rank)
    return files


def _describe(path: Path, rank: int) -> File:
    size = checksum = 0
    with path.open("rb", buffering=0) as file:
        while data := file.read(_CHUNK_BYTES):
            size, checksum = size + len(data), zlib.crc32(data, checksum)
    return File(size, checksum, rank)


def _write_durably(path: Path, text: str) -> None:
    with path.open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def _flush_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
