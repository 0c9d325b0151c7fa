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
from rankwise.protocol.snapshots import Fetch, Holder, Parts, Peer
from rankwise.protocol.stamps import STAMP_BYTES, used_bytes, write_stamp
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS, HEARTBEAT_SECONDS

SILENCE_SECONDS = DEFAULT_LEASE_SECONDS / 2
_CHUNK_BYTES = 2**20
# More connections than this are refused until others have ended, since they need no token yet.
_MAX_CONNECTIONS = 64
_KEPT_CONNECTIONS = 3  # by one reader of spans


class TransferServer:
    """Serves this node's own parts, and the copies that it holds."""

    def __init__(self, memory: SnapshotMemory, token: str) -> None:
        self._memory, self._token = memory, token
        self._changed, self._connections = asyncio.Event(), 0

    async def serve(self, listener: socket.socket) -> None:
        with contextlib.closing(await wire.listen(listener, self._accept)):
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
                while isinstance(request, Fetch) and request.span:
                    await self._send_span(request, channel, writer)
                    request = await asyncio.wait_for(channel.receive(), SILENCE_SECONDS)
                if isinstance(request, Fetch):
                    await self._answer(request, channel, reader, writer)
        self._connections -= 1

    async def _send_span(
        self, request: Fetch, channel: Channel, writer: asyncio.StreamWriter
    ) -> None:
        if (data := self._memory.read(request)) is None:
            raise ValueError("the part is no longer here")
        channel.send(Parts((len(data),)))
        writer.write(data)
        await asyncio.wait_for(writer.drain(), SILENCE_SECONDS)

    async def _answer(
        self,
        request: Fetch,
        channel: Channel,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        memory, snapshot = self._memory, request.snapshot
        while not (stamped := memory.files_with(request.node, snapshot)):
            is_overtaken = any(part.snapshot.key > snapshot.key for part in memory.held())
            if is_overtaken or reader.at_eof() or writer.is_closing():
                return
            channel.send(Heartbeat(0))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), HEARTBEAT_SECONDS)
        shared = [memory.slots[snapshot.slot or 0].shared] if request.with_shared else []
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(open(os.dup(fd), "rb")) for fd in (*stamped, *shared)]
            parts = Parts((*map(used_bytes, stamped), *(os.fstat(fd).st_size for fd in shared)))
            channel.send(parts)
            for file, size in zip(files, parts.sizes, strict=True):
                if size:
                    await asyncio.get_running_loop().sendfile(writer.transport, file, 0, size)
        # The kernel sends from the files' own pages, so a rank could have changed what was sent
        # until the other end had read it. If the stamps are still there by then, none has.
        await channel.receive()
        if memory.files_with(request.node, snapshot):
            channel.send(parts)


class SpanReader:
    """Reads spans from other agents, one at a time, and keeps its latest connections open."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._open: dict[Holder, tuple[Channel, asyncio.StreamReader]] = {}

    async def read(self, holder: Holder, request: Fetch) -> bytes:
        """Raises one of `channel.BROKEN` on failure."""
        if kept := self._open.pop(holder, None):
            with contextlib.suppress(*wire.BROKEN):  # the other end hangs up on an idle one
                return await self._ask(holder, request, *kept)
        if len(self._open) >= _KEPT_CONNECTIONS:
            self._open.pop(next(iter(self._open)))[0].close()
        return await self._ask(holder, request, *await _connect(holder, self._token))

    def close(self) -> None:
        for channel, _ in self._open.values():
            channel.close()

    async def _ask(
        self, holder: Holder, request: Fetch, channel: Channel, reader: asyncio.StreamReader
    ) -> bytes:
        with contextlib.ExitStack() as on_error:
            on_error.callback(channel.close)
            channel.send(request)
            [size] = (await _receive_parts(channel)).sizes
            data = await _read(reader, size)
            on_error.pop_all()
        self._open[holder] = channel, reader
        return data


async def fetch(
    peer: Peer | Holder,
    token: str,
    request: Fetch,
    stamped: Sequence[int],
    shared: int | None = None,
) -> float:
    """Fills the files from a peer, and returns how long the bytes took.

    Raises one of `channel.BROKEN` on failure, and the files then have no stamps.
    """
    channel, reader = await _connect(peer, token)
    with contextlib.closing(channel):
        channel.send(request)
        parts = await _receive_parts(channel)
        began, stamps = time.monotonic(), []
        for fd in stamped:
            write_stamp(fd, None)
        files = [*stamped, *([shared] if request.with_shared and shared is not None else [])]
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


def describe(error: Exception) -> str:
    return str(error) or "timed out"


async def _connect(peer: Peer | Holder, token: str) -> tuple[Channel, asyncio.StreamReader]:
    connecting = asyncio.open_connection(peer.host, peer.port, limit=_CHUNK_BYTES)
    reader, writer = await asyncio.wait_for(connecting, SILENCE_SECONDS)
    with contextlib.ExitStack() as on_error:
        on_error.callback((channel := Channel(reader, writer)).close)
        await asyncio.wait_for(channel.answer(token), SILENCE_SECONDS)
        on_error.pop_all()
    return channel, reader


async def _receive_parts(channel: Channel) -> Parts:
    while True:
        if isinstance(message := await asyncio.wait_for(channel.receive(), SILENCE_SECONDS), Parts):
            return message


async def _read(reader: asyncio.StreamReader, size: int) -> bytes:
    try:
        return await asyncio.wait_for(reader.readexactly(size), SILENCE_SECONDS)
    except asyncio.IncompleteReadError:
        raise ConnectionResetError("the peer closed the connection") from None
