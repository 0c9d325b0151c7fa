"""Reads the user's files that an import record names, before they can be edited."""

import contextlib
import functools
import os
from collections.abc import Mapping

from rankwise.protocol.standby import SOURCE_ENCODING, ImportRecord

MAX_BYTES = 16 * 2**20  # for one record; each standby gets a copy


def read(records: Mapping[int | None, ImportRecord]) -> dict[int | None, dict[str, str]]:
    """Each record's Python files, by local rank. One that has changed already is left out."""
    text_of = functools.cache(_text)
    found: dict[int | None, dict[str, str]] = {}
    for rank, record in records.items():
        found[rank], room = {}, MAX_BYTES
        for file, mtime in record.source_mtimes.items():
            if (text := text_of(file, mtime)) is not None and len(text) <= room:
                found[rank][file], room = text, room - len(text)
    return found


def _text(file: str, mtime: int) -> str | None:
    if not file.endswith((".so", ".pyc")):
        with contextlib.suppress(OSError), open(file, "rb") as source:
            data = source.read(MAX_BYTES + 1)
            if os.fstat(source.fileno()).st_mtime_ns == mtime:
                return data.decode(SOURCE_ENCODING)
    return None
