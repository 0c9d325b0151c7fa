"""Sends and receives an archive of code, on a connection to the coordinator."""

import asyncio

from rankwise.protocol.channel import Channel
from rankwise.protocol.revisions import MAX_ARCHIVE_BYTES, CodeArchive, digest

SILENCE_SECONDS = 30.0
_CHUNK_BYTES = 256 * 1024


async def send(channel: Channel, code: str, archive: bytes) -> None:
    """Raises one of `channel.BROKEN` unless the other end confirms that it has all of it."""
    channel.send(CodeArchive(code, len(archive)))
    for start in range(0, len(archive), _CHUNK_BYTES):
        chunk = archive[start : start + _CHUNK_BYTES]
        await asyncio.wait_for(channel.send_bytes(chunk), SILENCE_SECONDS)
    # Buffers on the way can hold all of the archive, so this may last as long as the transfer.
    await asyncio.wait_for(channel.receive(), SILENCE_SECONDS * (1 + len(archive) / 2**20))


async def receive(channel: Channel, announced: CodeArchive) -> bytes:
    """Raises one of `channel.BROKEN` unless what follows the announcement is that archive."""
    if not 0 <= announced.size <= MAX_ARCHIVE_BYTES:
        raise ValueError(f"the code is over {MAX_ARCHIVE_BYTES >> 20} MiB")
    archive = bytearray()
    while left := announced.size - len(archive):
        chunk = channel.receive_bytes(min(left, _CHUNK_BYTES))
        archive += await asyncio.wait_for(chunk, SILENCE_SECONDS)
    if digest(bytes(archive)) != announced.code:
        raise ValueError("the code was damaged on its way")
    channel.send(announced)
    return bytes(archive)
