"""The agent's snapshot service, which lasts as long as the agent."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from rankwise.agent import tasks
from rankwise.agent.settings import Settings
from rankwise.agent.setup.ports import listen
from rankwise.agent.snapshots import room
from rankwise.agent.snapshots.attempt import AttemptSnapshots, NodeResources
from rankwise.agent.snapshots.memory import SnapshotMemory
from rankwise.agent.snapshots.rank_server import RankServer
from rankwise.agent.snapshots.sessions import Sessions
from rankwise.agent.snapshots.spare import SpareSnapshots
from rankwise.agent.snapshots.transfer import TransferServer
from rankwise.machine import network
from rankwise.machine.memory import MemoryGauge, private_memory
from rankwise.protocol.config import LOOPBACK
from rankwise.protocol.sessions import Open
from rankwise.protocol.snapshots import Peer, Restore, SnapshotOrder, SnapshotReport

# In a planned stop, SIGTERM waits for the last snapshot for at most this share of the grace period.
FINISH_SHARE_OF_GRACE = 0.9


class Standbys(Protocol):
    @property
    def memory_bytes(self) -> int: ...

    def make_way(self) -> None: ...


class SnapshotService:
    """Keeps snapshots from one attempt to the next, and serves the ranks of the latest one.

    A job that never asks for a snapshot pays for one idle socket. The memory and the server for
    other agents are made when a rank or the coordinator first asks.
    """

    def __init__(
        self,
        send: Callable[[SnapshotReport], None],
        standbys: Standbys,
        has_run_out_of_memory: Callable[[], bool],
    ) -> None:
        self._send, self._standbys, self._has_run_out = send, standbys, has_run_out_of_memory
        self.rank_server = RankServer(self._serve_rank)
        self._node: NodeResources | None = None
        self._serving: asyncio.Task[None] | None = None
        self._attempt, self._store_host = -1, ""
        self._settings: Settings | None = None
        self._current: AttemptSnapshots | None = None
        self._spare: SpareSnapshots | None = None
        self._is_spare = False
        self._former: Restore | None = Restore()  # what the attempt before went on from, if known
        self._stop_began, self._finish_by = math.inf, -math.inf

    @property
    def has_memory(self) -> bool:
        """Whether this pod has ever been asked to hold a snapshot."""
        return self._node is not None

    def begin_attempt(self, attempt: int, settings: Settings, store_host: str) -> None:
        """No process of the former attempt is left, so nothing writes to the memory any more."""
        former = self._former_restore() if attempt == self._attempt + 1 else None
        for earlier in filter(None, [self._current, self._spare]):
            earlier.close()
        if self._node:
            self._node.memory.forget_steps()
        self._attempt, self._settings, self._store_host = attempt, settings, store_host
        self._current, self._stop_began, self._finish_by = None, math.inf, -math.inf
        self._former, self._is_spare, self._spare = former, False, None

    def sit_out(self, attempt: int, settings: Settings, store_host: str) -> None:
        """In place of `begin_attempt`, for a pod that is a spare in this attempt."""
        self.begin_attempt(attempt, settings, store_host)
        self._is_spare = True
        if self._node:  # it says what it holds before it is asked, so that no restore waits for it
            self._activate_spare()

    def follow(self, order: SnapshotOrder) -> None:
        if order.attempt == self._attempt:
            (self._activate_spare() if self._is_spare else self._activate()).follow(order)

    def send_report(self) -> None:
        """For a new connection, and for moments at which the coordinator needs the exact step."""
        if self._current:
            self._current.sync(is_forced=True)
        elif self._spare:
            self._spare.send_report()

    def begin_stop(self, grace: float, is_planned: bool) -> None:
        if self._stop_began == math.inf:
            self._stop_began = time.monotonic()
            self.send_report()
        finish_by = self._stop_began + FINISH_SHARE_OF_GRACE * grace
        self._finish_by = max(self._finish_by, finish_by) if is_planned else -math.inf

    def is_finishing(self) -> bool:
        """Whether SIGTERM should wait, since the ranks are taking or writing a last snapshot."""
        if not (current := self._current) or current.order.ending:
            return False
        if time.monotonic() < self._finish_by and current.sessions.are_together:
            return True
        current.give_up_on_last_snapshot()
        return False

    async def _serve_rank(
        self, request: Open, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if request.attempt == self._attempt and not self._is_spare:
            await self._activate().serve_rank(request, reader, writer)

    def _former_restore(self) -> Restore | None:
        """What the attempt that has just ended went on from, or else would have."""
        if self._is_spare:
            return None
        return (self._current and self._current.order.restore) or self._former

    def _activate(self) -> AttemptSnapshots:
        assert self._settings, "an attempt has begun"
        self._current = self._current or AttemptSnapshots(
            self._attempt, self._settings, self._resources(self._settings), self._former
        )
        return self._current

    def _activate_spare(self) -> SpareSnapshots:
        assert self._settings, "an attempt has begun"
        self._spare = self._spare or SpareSnapshots(
            self._attempt, self._settings.token, self._resources(self._settings)
        )
        return self._spare

    def _resources(self, settings: Settings) -> NodeResources:
        """The pod may run another node than it did when they were made."""
        node = self._node or self._make_resources(settings)
        address = node.address and replace(node.address, node=settings.position.node)
        self._node = replace(node, address=address)
        return self._node

    def _make_resources(self, settings: Settings) -> NodeResources:
        position, address = settings.position, None
        memory = SnapshotMemory(position.procs_per_node)
        server = TransferServer(memory, settings.token)
        if host := settings.address or network.address_towards(self._store_host):
            listener = listen(host if host == LOOPBACK else "", 0, "copies of snapshots")
            address = Peer(position.node, host, listener.getsockname()[1])
            self._serving = tasks.start(server.serve(listener))
        return NodeResources(memory, address, self._send, server.note_change, self._find_room)

    def _find_room(self, sessions: Sessions) -> str | None:
        """Ends the standbys if the snapshots need their memory. Returns why they do not fit."""
        assert self._settings
        assert self._node
        sizes, has_peer = sessions.sizes or (), self._settings.position.nodes > 1
        use = room.MemoryUse(
            free=MemoryGauge().free() or 2**62,  # 0 where it cannot be measured
            ranks=sum(private_memory(session.request.pid) for session in sessions.values()),
            snapshots=sum(one.reusable_bytes(sizes, has_peer) for one in self._node.memory.slots),
            standbys=self._standbys.memory_bytes,
            has_run_out=self._has_run_out(),
        )
        needed = room.needed_bytes(sizes, has_peer)
        config = self._settings.job.checkpoint
        objection = room.objection(needed, use, bool(config and config.folder))
        if not objection and room.shortfall(needed, use):
            self._standbys.make_way()
        return objection
