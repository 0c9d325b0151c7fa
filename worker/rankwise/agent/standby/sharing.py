"""Packs one pod's import records for another pod, and unpacks them there.

Two things differ between pods: when the user's files were written, and in local mode the folder
that they are in. So the files go by their content, and that folder by a stand-in for its path.
"""

import base64
import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from rankwise.protocol import codec
from rankwise.protocol.standby import ImportRecord, SharedImports

MAX_PACKED_BYTES = 59 * 1024
_FOLDER = json.dumps("\0files")[1:-1]  # no path or variable can have this in it


@dataclass(frozen=True)
class _Contents:
    """What a `SharedImports` has in it."""

    # Of each local rank in turn. A single one is for all.
    records: tuple[ImportRecord, ...] = ()
    digests: dict[str, str] = field(default_factory=dict)  # of the user's files that they imported


def pack(records: list[ImportRecord], folder: str | None) -> SharedImports:
    """Packs each local rank's record, or as much as fits. `folder` has the job's code and files.

    It reads the user's files. The result is empty if one has been edited since its import.
    """
    digests = {}
    pairs = (pair for record in records for pair in record.source_mtimes.items())
    for file, mtime in dict.fromkeys(pairs):  # in the order of their imports
        if version := _version(file):
            if version[0] != mtime:
                return SharedImports()
            digests[file] = version[1]
    records = [replace(record, source_mtimes={}) for record in _without_rank_0s_own(records)]
    while records:
        text = codec.dumps(_Contents(tuple(records), digests))
        text = text.replace(_in_json(folder), _FOLDER) if folder else text
        packed = base64.b64encode(zlib.compress(text.encode(errors="surrogatepass"))).decode()
        if len(packed) <= MAX_PACKED_BYTES:
            return SharedImports(packed)
        records = _reduced(records)
    return SharedImports()


def unpack(
    shared: SharedImports, local_ranks: Iterable[int | None], folder: str | None
) -> Mapping[int | None, ImportRecord]:
    """A record for each local rank. It reads this pod's copies of the user's files.

    Raises ValueError, with the reason, if the records are of no use here.
    """
    try:
        text = zlib.decompress(base64.b64decode(shared.packed)).decode(errors="surrogatepass")
    except zlib.error:
        raise ValueError("a file was edited after its import, or there are too many") from None
    contents, mtimes = codec.loads(_Contents, text.replace(_FOLDER, _in_json(folder or ""))), {}
    for file, digest in contents.digests.items():
        if version := _version(file):  # a file that a rank generates is not here yet
            if version[1] != digest:
                raise ValueError(f"{file} is different here")
            mtimes[file] = version[0]
    records = [replace(record, source_mtimes=mtimes) for record in contents.records]
    return {rank: records[(rank or 0) % len(records)] for rank in local_ranks}


def _without_rank_0s_own(records: list[ImportRecord]) -> list[ImportRecord]:
    """Leaves out what only rank 0 imports, such as a tracker, since a spare may become any node."""
    first, *others = records
    if not others or first.position.get("RANK") != "0":
        return records
    common = {entry.name for record in others for entry in record.imports}
    imports = tuple(entry for entry in first.imports if entry.name in common)
    return [replace(first, imports=imports), *others]


def _reduced(records: list[ImportRecord]) -> list[ImportRecord]:
    """One record in place of several, or else the first half of its imports, or else nothing."""
    first = records[0]
    if records[1:]:
        return [first]
    half = first.imports[: len(first.imports) // 2]
    return [replace(first, imports=half, stop_reason="the script has too many imports")] * bool(
        half
    )


def _version(file: str) -> tuple[int, str] | None:
    """The file's modification time and a digest of its content, or None if it cannot be read."""
    with contextlib.suppress(OSError), open(file, "rb") as source:
        digest = hashlib.sha256(source.read()).hexdigest()[:12]
        return os.fstat(source.fileno()).st_mtime_ns, digest
    return None


def _in_json(path: str) -> str:
    return codec.dumps(path)[1:-1]
