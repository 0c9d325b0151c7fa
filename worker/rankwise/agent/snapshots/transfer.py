"""Moves parts of snapshots between agents, which prove to each other that they hold the token.

An agent only ever copies bytes. It never looks at a snapshot beyond its stamp.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Sequence

from rankwise.agent.snapshots.memory import SnapshotMemory
from rankwise.protocol import channel as wire
from rankwise.protocol.channel import Channel
from rankwise.protocol.messages import Heartbeat, Welcome
from rankwise.protocol.snapshots import Fetch, Parts, Peer
from rankwise.protocol.stamps import STAMP_BYTES, write_stamp
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS, HEARTBEAT_SECONDS

SILENCE_SECONDS = DEFAULT_LEASE_SECONDS / 2
_CHUNK_BYTES = 2**20
# More connections than this are refused until others have ended, since they need no token yet.
_MAX_CONNECTIONS = 64


class TransferServer:
    """Serves this node's own parts, and the copies that it holds."""

    def __init__(self, memory: SnapshotMemory, token: str) -> None:
        self._memory, self._token = memory, token
        self._changed, self._connections = asyncio.Event(), 0

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._accept, sock=listener, limit=wire.MESSAGE_LIMIT)
        with contextlib.closing(server):
            await asyncio.Future()

    def note_change(self) -> None:
        """Wakes the requests that wait for this node's ranks to take their snapshot."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel, ends = Channel(reader, writer), (*wire.BROKEN, asyncio.CancelledError)
        self._connections += 1
        # Python's sendfile raises RuntimeError if the other end has hung up.
        with contextlib.closing(channel), contextlib.suppress(*ends, RuntimeError):
            if self._connections <= _MAX_CONNECTIONS:
                await asyncio.wait_for(channel.challenge(self._token, Welcome(0)), SILENCE_SECONDS)
                request = await asyncio.wait_for(channel.receive(), SILENCE_SECONDS)
                if isinstance(request, Fetch):
                    await self._answer(request, channel, reader, writer)
        self._connections -= 1

    async def _answer(
        self,
        request: Fetch,
        channel: Channel,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        memory, snapshot = self._memory, request.snapshot
        while not (stamped := memory.files_with(request.node, snapshot)):
            if reader.at_eof() or writer.is_closing():
                return
            channel.send(Heartbeat(0))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), HEARTBEAT_SECONDS)
        shared = [memory.slots[snapshot.slot or 0].shared] if request.with_shared else []
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(open(os.dup(fd), "rb")) for fd in (*stamped, *shared)]
            parts = Parts(tuple(os.fstat(file.fileno()).st_size for file in files))
            channel.send(parts)
            for file, size in zip(files, parts.sizes, strict=True):
                if size:
                    await asyncio.get_running_loop().sendfile(writer.transport, file, 0, size)
        # The kernel sends from the files' own pages, so a rank could have changed what was sent
        # until the other end had read it. If the stamps are still there by then, none has.
        await channel.receive()
        if memory.files_with(request.node, snapshot):
            channel.send(parts)


async def fetch(
    peer: Peer, token: str, request: Fetch, stamped: Sequence[int], shared: int | None = None
) -> float:
    """Fills the files from a peer, and returns how long the bytes took.

    Raises one of `channel.BROKEN` on failure, and the files then have no stamps.
    """
    connecting = asyncio.open_connection(peer.host, peer.port, limit=_CHUNK_BYTES)
    reader, writer = await asyncio.wait_for(connecting, SILENCE_SECONDS)
    with contextlib.closing(channel := Channel(reader, writer)):
        await asyncio.wait_for(channel.answer(token), SILENCE_SECONDS)
        channel.send(request)
        parts = await _receive_parts(channel)
        began, stamps = time.monotonic(), []
        for fd in stamped:
            write_stamp(fd, None)
        files = [*stamped, *([] if shared is None else [shared])]
        for fd, size in zip(files, parts.sizes, strict=True):
            if fd != shared:
                stamps.append(await _read(reader, STAMP_BYTES))
            for offset in range(0 if fd == shared else STAMP_BYTES, size, _CHUNK_BYTES):
                data = await _read(reader, min(_CHUNK_BYTES, size - offset))
                if os.pwrite(fd, data, offset) < len(data):
                    raise OSError("there is no memory for the copy")
        channel.send(Heartbeat(0))
        await _receive_parts(channel)
    for fd, stamp in zip(stamped, stamps, strict=True):
        os.pwrite(fd, stamp, 0)
    return time.monotonic() - began


async def _receive_parts(channel: Channel) -> Parts:
    while True:
        if isinstance(message := await asyncio.wait_for(channel.receive(), SILENCE_SECONDS), Parts):
            return message


async def _read(reader: asyncio.StreamReader, size: int) -> bytes:
    try:
        return await asyncio.wait_for(reader.readexactly(size), SILENCE_SECONDS)
    except asyncio.IncompleteReadError:
        raise ConnectionResetError("the peer closed the connection") from None
