"""The agent's end of its probes' connections, and what each probe has said."""

import asyncio
import contextlib
import hmac
import math
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwise.console import log
from rankwise.diagnosis.exits import FATAL
from rankwise.protocol import codec
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.rank_state import RankActivity, RankState
from rankwise.protocol.samples import Hello, Sample
from rankwise.protocol.standby import ImportRecord

_LINE_LIMIT = 1024 * 1024
_DUMP_LIMIT = 64 * 1024
_STEADY_MOVES = 3


@dataclass
class ProbedRank:
    """A process with a probe. Behind a shell, a rank may have several in turn."""

    hello: Hello
    sample: Sample
    heard: float
    moved: float
    pauses: list[float] = field(default_factory=list)  # the two longest
    dump: str = ""  # what faulthandler has written since the last sample
    ended: float = math.inf  # when it first showed that it was ending
    closed: float = math.inf
    has_raised: bool = False  # seen as it happened, and not only inferred at the end
    asked: float = -math.inf  # for a dump
    moves: int = 0  # samples that showed progress, counted afresh from its first step
    recipe: ImportRecord | None = None
    live_stack: RankState | None = None

    @property
    def is_connected(self) -> bool:
        return self.closed == math.inf

    @property
    def is_trainer(self) -> bool:
        return self.sample.has_joined or self.sample.progress.step is not None

    @property
    def has_failed(self) -> bool:
        return bool(self.sample.ending and self.sample.ending.code) or FATAL in self.dump

    @property
    def has_vanished(self) -> bool:
        return not (self.is_connected or self.sample.is_goodbye or self.has_failed)

    @property
    def is_steady(self) -> bool:
        """By then it has imported, and allocated, most of what it is going to."""
        needed = _STEADY_MOVES * (1 if self.sample.progress.step is not None else 3)
        return self.is_trainer and self.moves >= needed

    def take(self, sample: Sample, now: float) -> None:
        if sample.state.marks != self.sample.state.marks:
            is_first_step = self.sample.progress.step is None and sample.progress.step is not None
            self.pauses = [] if is_first_step else sorted([*self.pauses, now - self.moved])[-2:]
            self.moved, self.moves = now, 1 if is_first_step else self.moves + 1
        self.recipe, self.live_stack = (
            sample.recipe or self.recipe,
            sample.live_stack or self.live_stack,
        )
        if sample.ending or sample.is_goodbye:
            self.ended = min(self.ended, now)
        self.has_raised |= bool(sample.ending and not sample.is_goodbye)
        self.sample, self.heard = sample, now
        self.dump = self.dump if FATAL in self.dump else ""


@dataclass
class _Connection:
    unread: bytes = b""
    probed: ProbedRank | None = None
    is_for_dumps: bool = False


class ProbeServer:
    """For one attempt. On plain sockets, so that `catch_up` can read all that has been sent."""

    def __init__(self, on_news: Callable[[], None]) -> None:
        """News is a first step, or an end."""
        self.probed_ranks: list[ProbedRank] = []
        self._on_news, self._secret = on_news, secrets.token_hex(16)
        self._connections: dict[socket.socket, _Connection] = {}
        self._loop = asyncio.get_running_loop()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self.catch_up)

    @property
    def address(self) -> str:
        return f"{self._listener.getsockname()[1]}:{self._secret}"

    def catch_up(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                peer = self._listener.accept()[0]
                peer.setblocking(False)
                self._connections[peer] = _Connection()
                self._loop.add_reader(peer, self.catch_up)
        now = time.monotonic()  # one for all, since the order of reading means nothing
        for peer in list(self._connections):
            self._read(peer, now)

    def ask(self, request: bytes) -> None:
        for peer, connection in self._connections.items():
            if connection.probed and not connection.is_for_dumps:
                with contextlib.suppress(OSError):
                    peer.send(request)

    def close(self) -> None:
        for peer in [self._listener, *self._connections]:
            self._loop.remove_reader(peer)
            peer.close()
        self._connections.clear()

    def _read(self, peer: socket.socket, now: float) -> None:
        connection = self._connections[peer]
        try:
            while data := peer.recv(65536):
                self._take(connection, data, now)
        except BlockingIOError:
            return
        except (OSError, ValueError):
            pass
        self._loop.remove_reader(peer)
        peer.close()
        del self._connections[peer]
        if (probed := connection.probed) and not connection.is_for_dumps:
            probed.closed, probed.ended = now, min(probed.ended, now)
            self._loop.call_soon(self._on_news)

    def _take(self, connection: _Connection, data: bytes, now: float) -> None:
        *lines, connection.unread = (connection.unread + data).split(b"\n")
        if len(connection.unread) > _LINE_LIMIT:
            raise ValueError("this is no probe")
        for line in lines:
            if not (probed := connection.probed):
                self._greet(connection, codec.loads(Hello, line), now)
            elif connection.is_for_dumps:
                text = line.decode(errors="replace")
                probed.dump = f"{probed.dump}{text}\n"[:_DUMP_LIMIT]
                if text:
                    log(f"rank {probed.hello.rank}: {text}")
            else:
                former = probed.sample.progress.step
                probed.take(codec.loads(Sample, line), now)
                if probed.sample.ending or (
                    former is None and probed.sample.progress.step is not None
                ):
                    self._loop.call_soon(self._on_news)

    def _greet(self, connection: _Connection, hello: Hello, now: float) -> None:
        if not hmac.compare_digest(hello.secret.encode(), self._secret.encode()):
            raise ValueError("this is no probe of this attempt")
        known = [it for it in self.probed_ranks if it.hello.pid == hello.pid]
        if not (hello.is_for_dumps and known):
            blank = Sample(ProgressSample(), RankState(hello.rank, RankActivity.BUSY))
            known = [ProbedRank(hello, blank, now, now)]
            # A shell script can run any number of short programs.
            self.probed_ranks = [
                it
                for it in self.probed_ranks
                if it.hello.rank != hello.rank or it.is_connected or it.is_trainer
            ] + known
        connection.probed, connection.is_for_dumps = known[-1], hello.is_for_dumps
