"""Gets what a node needs of a snapshot from the pods that hold its parts."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rankwise.agent.snapshots import transfer
from rankwise.agent.snapshots.memory import SnapshotMemory
from rankwise.protocol import channel as wire
from rankwise.protocol import codec
from rankwise.protocol.sessions import ReadAnswer
from rankwise.protocol.snapshots import Fetch, Gathering, Holder, Snapshot
from rankwise.protocol.timing import DEFAULT_LEASE_SECONDS

T = TypeVar("T")

# For how long a node tries to get a part from the pods that hold it.
FETCH_SECONDS = 2 * DEFAULT_LEASE_SECONDS


class OutOfReach(Exception):
    """No pod that holds a part has answered."""


class Gatherer:
    """It never overwrites a part of the snapshot, which other nodes or a later attempt may need."""

    def __init__(
        self, snapshot: Snapshot, plan: Gathering, memory: SnapshotMemory, token: str
    ) -> None:
        self._snapshot, self._plan, self._memory, self._token = snapshot, plan, memory, token
        self._failed: set[Holder] = set()

    async def fetch_part(self) -> None:
        """Fetches a whole part if the ranks restore it in place, or need its replicated tensors."""
        snapshot, node = self._snapshot, self._plan.part
        has_part = any(part.snapshot == snapshot for part in self._memory.held())
        if has_part or not (self._plan.is_in_place or snapshot.layout):
            return
        slot = self._memory.slots[snapshot.slot or 0]
        request = Fetch(node, snapshot, with_shared=bool(snapshot.layout))
        await self._ask_holders(
            node, lambda holder: transfer.fetch(holder, self._token, request, slot.own, slot.shared)
        )

    async def serve_reads(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers a rank that reads its new shards from the former ranks' files."""
        with contextlib.closing(transfer.SpanReader(self._token)) as remote:
            while line := await reader.readline():
                try:
                    data = await self._read(codec.loads(Fetch, line), remote)
                except OutOfReach as error:
                    writer.write(codec.dump_line(ReadAnswer(str(error))))
                else:
                    writer.write(codec.dump_line(ReadAnswer()))
                    writer.write(data)
                await writer.drain()

    async def _read(self, request: Fetch, remote: transfer.SpanReader) -> bytes:
        if (data := self._memory.read(request)) is not None:
            return data
        return await self._ask_holders(request.node, lambda holder: remote.read(holder, request))

    async def _ask_holders(self, node: int, ask: Callable[[Holder], Awaitable[T]]) -> T:
        holders = [holder for holder in self._plan.holders if node in holder.parts]
        deadline, why = time.monotonic() + FETCH_SECONDS, "no pod holds it"
        while holders and time.monotonic() < deadline:
            for holder in sorted(holders, key=self._failed.__contains__):
                try:
                    return await ask(holder)
                except wire.BROKEN as error:
                    self._failed.add(holder)
                    why = f"{holder.host}: {transfer.describe(error)}"
            await asyncio.sleep(0.5)
        part = f"node {node}'s part of the snapshot of step {self._snapshot.step}"
        raise OutOfReach(f"cannot fetch {part} ({why})")
