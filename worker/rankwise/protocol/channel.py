"""A TCP connection whose two ends have proved that they hold the job's token.

Each message is one line of JSON. The token itself never travels: each end signs both ends' nonces.
"""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rankwise.protocol import codec
from rankwise.protocol.messages import KINDS, Message, Welcome

MESSAGE_LIMIT = 64 * 1024
HANDSHAKE_SECONDS = 10.0
# The most messages of unknown kinds to skip in a row. A flood of them would keep the reader busy.
MAX_SKIPPED = 100
# A SYN sent before kube-proxy knows the Service is lost, and a fresh dial beats TCP's backoff.
CONNECT_SECONDS = 1.0

# Everything that a dead, slow or foreign peer can cause.
BROKEN = (OSError, ValueError, asyncio.TimeoutError)

_KIND_OF = {message_class: kind for kind, message_class in KINDS.items()}


@dataclass(frozen=True)
class _Greeting:
    """A line of the handshake."""

    nonce: str = ""
    proof: str = ""


def encode(message: Message) -> bytes:
    return codec.dump_line([_KIND_OF[type(message)], message])


def decode(line: bytes) -> Message | None:
    """Returns None for a message that only a later version knows. Raises ValueError for junk."""
    match codec.parse(line):
        case [str(kind), body]:
            try:
                return codec.build(KINDS[kind], body) if kind in KINDS else None
            except codec.UnknownWord:
                return None
    raise ValueError("not a Rankwise message")


def limit_read_size(writer: asyncio.StreamWriter) -> None:
    """Makes it cheaper to read a short line from this connection.

    For each read asyncio allocates 256 KiB, which is so much that glibc maps and unmaps new pages
    every time. `max_size` is not documented, but setting it is harmless where it has no meaning.
    """
    writer.transport.max_size = MESSAGE_LIMIT  # type: ignore[attr-defined]


class Channel:
    """One end of a connection. Sending never waits, and does nothing once it is closed."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        decode: Callable[[bytes], Message | None] = decode,
    ) -> None:
        self._reader, self._writer, self._decode = reader, writer, decode

    @property
    def peer_host(self) -> str:
        return self.peer_address[0]

    @property
    def peer_address(self) -> tuple[str, int]:
        host, port, *_ = self._writer.get_extra_info("peername")
        return host, port

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line)

    async def receive(self) -> Message:
        """Raises one of `BROKEN` if the connection has ended or the line is not a message."""
        for _ in range(MAX_SKIPPED):
            if message := self._decode(await self._read_line()):
                return message
        raise ValueError("not a Rankwise message")

    async def send_bytes(self, data: bytes) -> None:
        """For bytes that a message has announced. Unlike `send`, it waits for a slow reader."""
        self._writer.write(data)
        await self._writer.drain()

    async def receive_bytes(self, most: int) -> bytes:
        if not (data := await self._reader.read(most)):
            raise ConnectionResetError("the peer closed the connection")
        return data

    def close(self) -> None:
        self._writer.close()

    async def _read_line(self) -> bytes:
        line = await self._reader.readline()
        if not line.endswith(b"\n"):
            raise ConnectionResetError("the peer closed the connection")
        return line

    async def challenge(self, token: str, welcome: Welcome) -> None:
        """The coordinator's half of the handshake."""
        nonce = secrets.token_hex(16)
        self.send_encoded(codec.dump_line(_Greeting(nonce)))
        theirs = codec.loads(_Greeting, await self._read_line())
        _check(theirs.proof, _sign(token, "caller", nonce, theirs.nonce))
        proof = _sign(token, "coordinator", nonce, theirs.nonce)
        self.send_encoded(codec.dump_line(_Greeting(proof=proof)))
        self.send(welcome)

    async def answer(self, token: str) -> Welcome:
        """The caller's half of the handshake."""
        nonce = secrets.token_hex(16)
        theirs = codec.loads(_Greeting, await self._read_line())
        proof = _sign(token, "caller", theirs.nonce, nonce)
        self.send_encoded(codec.dump_line(_Greeting(nonce, proof)))
        try:
            reply = codec.loads(_Greeting, await self._read_line())
        except ConnectionResetError:
            raise PermissionError("the coordinator did not accept this token") from None
        _check(reply.proof, _sign(token, "coordinator", theirs.nonce, nonce))
        welcome = await self.receive()
        if not isinstance(welcome, Welcome):
            raise ValueError("the coordinator sent no welcome")
        return welcome


async def listen(listener: socket.socket, accept: Callable[..., Awaitable[None]]) -> asyncio.Server:
    """Passes each connection to `accept`, as a reader and a writer."""
    # Connections inherit this. Without it, the second of two messages waits up to 40 ms for the
    # first to be acknowledged. asyncio does not set it for a socket from `socket.create_server`.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return await asyncio.start_server(
        accept, sock=listener, limit=MESSAGE_LIMIT, backlog=socket.SOMAXCONN
    )


async def dial(host: str, port: int, token: str) -> tuple[Channel, Welcome]:
    """Connects to a coordinator, and goes through the handshake."""
    connecting = asyncio.open_connection(host, port, limit=MESSAGE_LIMIT)
    reader, writer = await asyncio.wait_for(connecting, CONNECT_SECONDS)
    limit_read_size(writer)
    channel = Channel(reader, writer)
    try:
        return channel, await asyncio.wait_for(channel.answer(token), HANDSHAKE_SECONDS)
    except BaseException:
        channel.close()
        raise


def _sign(token: str, *parts: str) -> str:
    return hmac.new(token.encode(), codec.dumps(parts).encode(), "sha256").hexdigest()


def _check(proof: str, expected: str) -> None:
    if not hmac.compare_digest(proof.encode(), expected.encode()):
        raise PermissionError("the peer does not hold this job's token")
