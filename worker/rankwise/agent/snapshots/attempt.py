"""One node's snapshots in one attempt: it passes orders on to the ranks, and reports back."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from rankwise.agent import tasks
from rankwise.agent.settings import Settings
from rankwise.agent.snapshots import transfer
from rankwise.agent.snapshots.gathering import Gatherer, OutOfReach
from rankwise.agent.snapshots.memory import SnapshotMemory
from rankwise.agent.snapshots.rank_server import answer
from rankwise.agent.snapshots.sessions import Session, Sessions
from rankwise.protocol import channel as wire
from rankwise.protocol import codec
from rankwise.protocol.checkpoints import list_checkpoints
from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.sessions import Open, Opened, Place, RankOrder, RankReport
from rankwise.protocol.snapshots import (
    Ending,
    Fetch,
    Gathering,
    Peer,
    Restore,
    RoundResult,
    Snapshot,
    SnapshotOrder,
    SnapshotReport,
)
from rankwise.text import count


@dataclass(frozen=True)
class NodeResources:
    """What outlives an attempt."""

    memory: SnapshotMemory
    address: Peer | None  # of the server for other agents
    send: Callable[[SnapshotReport], None]
    on_snapshot: Callable[[], None]  # the ranks have taken one
    find_room: Callable[[Sessions], str | None]  # returns why there is none


class AttemptSnapshots:
    """Follows the coordinator's snapshot orders for one attempt.

    Every event ends in `sync`, which works out afresh what the ranks and the coordinator should
    know, and sends whatever has changed.
    """

    def __init__(
        self, attempt: int, settings: Settings, node: NodeResources, former: Restore | None
    ) -> None:
        self.order = SnapshotOrder(attempt)
        self.sessions = Sessions(settings.position.procs_per_node)
        self._settings, self._node, memory = settings, node, node.memory
        self._config = settings.job.checkpoint or CheckpointConfig()
        self._report = SnapshotReport(attempt, node.address, memory.held(), memory.copies(), former)
        self._gatherer: Gatherer | None = None
        self._former_node: int | None = None  # whose state the ranks read through the gatherer
        self._has_made_room = False
        # The slots that hold a snapshot of another size, and so may be larger than they need be.
        self._untrimmed = {
            part.snapshot.slot
            for part in self._report.held
            if part.snapshot.nodes != settings.position.nodes
        }
        self._sent: SnapshotReport | None = None
        self._restore: asyncio.Future[Restore] = asyncio.get_running_loop().create_future()
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by purpose
        self._copying: int | None = None  # the number of the round whose copy is being fetched
        if settings.position.node == 0:
            self._start("list", self._list_checkpoints())

    def follow(self, order: SnapshotOrder) -> None:
        if order.round != self.order.round:
            self._cancel("copy")
        if order.restore and not self.order.restore:
            self._start("restore", self._prepare(order.restore, order.gathering))
        self.order = replace(order, ending=order.ending or self.order.ending)
        self.sync()

    def give_up_on_last_snapshot(self) -> None:
        self.follow(replace(self.order, ending=self.order.ending or Ending.UNSAVED))

    def close(self) -> None:
        for purpose in list(self._tasks):
            self._cancel(purpose)
        for session in self.sessions.values():
            session.writer.close()

    async def serve_rank(
        self, request: Open, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        position = self._settings.position
        if request.is_for_reading:
            if self._gatherer:
                await self._gatherer.serve_reads(reader, writer)
            return
        if request.group_size not in (None, position.world_size):
            self._refuse_group(request, writer)
            return
        place = Place(position.rank(0) if request.rank is None else request.rank, position)
        former = self.sessions.get(place.local_rank)
        is_taken = former and former.is_open and former.request.pid != request.pid
        if place.rank not in position.ranks or is_taken:
            warning = f"process {request.pid} has no snapshots, since it is not one of the ranks"
            answer(writer, Opened(warning=warning))
            return
        session = Session(request, former.call + 1 if former else 0, writer)
        self.sessions[place.local_rank] = session
        try:
            self.sync()
            restore = _for_call(await asyncio.shield(self._restore), session)
            opened = Opened(place, self._settings.job.run_id, self._config, restore)
            if self._former_node is not None:
                former_position = replace(position, node=self._former_node)
                opened = replace(opened, former_rank=former_position.rank(place.local_rank))
            if former and former.request.pid != request.pid and not restore.snapshot:
                opened = replace(opened, warning=_run_again(former, session))
            answer(writer, opened, self._node.memory.files_for(place.local_rank))
            session.takes_orders = True
            self.sync()
            while line := await reader.readline():
                session.report = codec.loads(RankReport, line)
                self.sync()
        finally:
            session.is_open = False
            self.sync()

    def sync(self, is_forced: bool = False) -> None:
        """`is_forced` sends the report even if only its step has changed, or nothing at all."""
        self._grant_memory()
        self._check_round()
        for session in self.sessions.values():
            session.send(RankOrder(self.order, session.granted))
        if write := self.order.write:
            self._report = replace(self._report, write=self.sessions.result_of_write(write))
        report = self.sessions.describe(self._report)
        if report != self._sent or is_forced:
            self._sent = report
            self._node.send(replace(report, step=self._node.memory.step))

    def _refuse_group(self, request: Open, writer: asyncio.StreamWriter) -> None:
        """To restore only those of its members that pass for ranks would split the group."""
        problem = (
            f"keeps no snapshots or checkpoints: the script's process group has "
            f"{request.group_size} members, and the job has "
            f"{count(self._settings.position.world_size, 'rank')}; if the script starts its own "
            "processes, set launch: PerNode, and procsPerNode to their number on each node"
        )
        answer(writer, Opened(warning=f"this node {problem}"))
        if not self.sessions:
            self._report = replace(self._report, no_room=problem)
            self.sync()

    def _grant_memory(self) -> None:
        sessions, memory = self.sessions.values(), self._node.memory
        if not self.sessions.sizes:
            return
        if not self.order.uses_memory:  # and every rank has restored what there was
            if memory.allocated_bytes and not self.order.keeps_restored:
                memory.release()
        elif not self._report.no_room and any(one.granted != one.report.size for one in sessions):
            self._clear_slot_of_other_size()
            self._report = replace(self._report, no_room=self._node.find_room(self.sessions))
            for session in () if self._report.no_room else sessions:
                session.granted = session.report.size

    def _clear_slot_of_other_size(self) -> None:
        """Once, before any round. The other slot has the restored snapshot, and stays as it is."""
        restore, has_done_so, self._has_made_room = self.order.restore, self._has_made_room, True
        restored = restore.snapshot if restore and not restore.folder else None
        if restored and restored.nodes != self._settings.position.nodes and not has_done_so:
            self._node.memory.slots[1 - (restored.slot or 0)].clear()
            self._untrimmed.add(restored.slot)

    def _check_round(self) -> None:
        """Once the ranks have taken their snapshot, fetches the copy that completes the round."""
        ordered = self.order.round
        if not ordered or self._copying == ordered.snapshot.number:
            return
        if not (result := self.sessions.result_of_round(ordered)):
            return
        self._node.on_snapshot()
        self._trim_slot(result)
        if result.taken and (peer := self.order.copy_from):
            self._copying = result.number
            self._start("copy", self._fetch_copy(peer, result.taken, result))
        else:
            self._report = replace(self._report, round=result)

    def _trim_slot(self, result: RoundResult) -> None:
        """After a change of size, once for each slot."""
        taken, sessions = result.taken, self.sessions
        if taken and taken.slot in self._untrimmed and sessions.sizes:
            self._untrimmed.remove(taken.slot)
            self._node.memory.slots[taken.slot or 0].trim(sessions.sizes)

    async def _fetch_copy(self, peer: Peer, snapshot: Snapshot, result: RoundResult) -> None:
        files, node = self._node.memory.slots[snapshot.slot or 0].copy, self._settings.position.node
        request = Fetch(peer.node, snapshot, with_shared=False)
        try:
            seconds = await transfer.fetch(peer, self._settings.token, request, files)
            result = replace(result, copy_seconds=seconds)
        except wire.BROKEN as error:
            problem = (
                f"node {node} cannot copy node {peer.node}'s snapshot: {transfer.describe(error)}"
            )
            result = replace(result, copy_problem=problem)
        self._report = replace(self._report, round=result)
        self.sync()

    async def _prepare(self, restore: Restore, plan: Gathering | None) -> None:
        """Lets the ranks restore, once this node has what it needs of the snapshot."""
        if plan and restore.snapshot:
            memory, token = self._node.memory, self._settings.token
            self._gatherer = Gatherer(restore.snapshot, plan, memory, token)
            self._former_node = None if plan.is_in_place else plan.part
            try:
                await self._gatherer.fetch_part()
            except OutOfReach as error:
                restore = Restore(problem=f"node {self._settings.position.node} {error}")
                self._report = replace(self._report, unusable=restore.problem)
                self.sync()
        self._restore.set_result(restore)

    async def _list_checkpoints(self) -> None:
        job = self._settings.job.run_id
        listing = await tasks.in_daemon_thread(lambda: list_checkpoints(self._config, job))
        self._report = replace(self._report, listing=listing)
        self.sync()

    def _start(self, purpose: str, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[purpose] = tasks.start(work)

    def _cancel(self, purpose: str) -> None:
        with contextlib.suppress(KeyError):
            self._tasks.pop(purpose).cancel()


def _for_call(restore: Restore, session: Session) -> Restore:
    """A state is restored only into the call that it came from.

    The first call's label is not compared, so that an edit such as more epochs loses nothing.
    """
    snapshot = restore.snapshot
    if not snapshot or session.call == snapshot.call == 0:
        return restore
    is_same = (session.call, session.request.label) == (snapshot.call, snapshot.label)
    return restore if is_same else Restore()


def _run_again(former: Session, session: Session) -> str | None:
    if former.request.label != session.request.label:
        return None
    return (
        "the command has run the script again by itself, so it starts over; let the command fail "
        "instead, since only an attempt that Rankwise starts gets the snapshot back"
    )
