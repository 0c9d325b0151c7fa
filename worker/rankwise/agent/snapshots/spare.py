"""A spare's snapshots in one attempt: what it holds from earlier ones, and a lone node's copy."""

import asyncio
import time
from dataclasses import replace

from rankwise.agent import tasks
from rankwise.agent.snapshots import transfer
from rankwise.agent.snapshots.attempt import NodeResources
from rankwise.protocol import channel as wire
from rankwise.protocol.snapshots import (
    Fetch,
    Peer,
    RoundResult,
    Snapshot,
    SnapshotOrder,
    SnapshotReport,
)


class SpareSnapshots:
    """Follows the coordinator's snapshot orders for an attempt in which this pod has no ranks."""

    def __init__(self, attempt: int, token: str, node: NodeResources) -> None:
        self._token, self._node, memory = token, node, node.memory
        self._order = SnapshotOrder(attempt)
        self._report = SnapshotReport(attempt, node.address, memory.held(), memory.copies())
        self._copying: asyncio.Task[None] | None = None
        self._unused = set(memory.slots)  # what they hold from earlier attempts may be larger
        self.send_report()

    def follow(self, order: SnapshotOrder) -> None:
        self._order = order
        if not order.uses_memory:
            self.close()
            if self._node.memory.allocated_bytes:
                self._node.memory.release()
        elif not self._copying or self._copying.done():
            self._copying = tasks.start(self._copy_until_up_to_date())

    def send_report(self) -> None:
        self._node.send(self._report)

    def close(self) -> None:
        if self._copying:
            self._copying.cancel()
        self._copying = None

    async def _copy_until_up_to_date(self) -> None:
        """A newer order does not cut a copy short, or a slow one might never end."""
        while (ordered := self._order.round) and (peer := self._order.copy_from):
            if self._report.round and self._report.round.number == ordered.snapshot.number:
                return
            self._report = replace(self._report, round=await self._copy(peer, ordered.snapshot))
            self.send_report()

    async def _copy(self, peer: Peer, snapshot: Snapshot) -> RoundResult:
        """The copy goes where the node has it, so that this pod can take its place at once."""
        memory, began = self._node.memory, time.monotonic()
        slot, request = memory.older_slot(), Fetch(peer.node, snapshot, bool(snapshot.layout))
        if slot in self._unused:
            self._unused.remove(slot)
            slot.clear()
        try:
            await transfer.fetch(peer, self._token, request, slot.own, slot.shared)
        except wire.BROKEN as error:
            problem = f"a spare cannot copy node 0's snapshot: {transfer.describe(error)}"
            seconds = min(time.monotonic() - began, transfer.SILENCE_SECONDS)
            return RoundResult(snapshot.number, copy_seconds=seconds, copy_problem=problem)
        memory.move(slot, snapshot.slot or 0)
        return RoundResult(snapshot.number, snapshot, copy_seconds=time.monotonic() - began)
