"""An agent's memory for snapshots, and copies between agents, on real sockets."""

import asyncio
import contextlib
import os
import random
import socket
from dataclasses import replace

import pytest

from rankwise.agent.snapshots import gathering, room, transfer
from rankwise.agent.snapshots.attempt import NodeResources
from rankwise.agent.snapshots.memory import SnapshotMemory
from rankwise.agent.snapshots.spare import SpareSnapshots
from rankwise.protocol.channel import BROKEN
from rankwise.protocol.sessions import Size
from rankwise.protocol.snapshots import (
    Copy,
    Fetch,
    Gathering,
    Holder,
    Peer,
    Round,
    Snapshot,
    SnapshotOrder,
    Span,
)
from rankwise.protocol.stamps import STAMP_BYTES, Stamp, write_stamp

SNAPSHOT = Snapshot(attempt=0, number=7, step=12, slot=1)
DATA = random.Random(0).randbytes(3 * 2**20 + 5)
MIB = 2**20


def take(memory, snapshot=SNAPSHOT):
    os.pwrite(memory.slots[1].shared, b"shared", 0)
    for fd in memory.slots[1].own:
        os.pwrite(fd, DATA, STAMP_BYTES)
        write_stamp(fd, Stamp(Copy(3, snapshot), STAMP_BYTES, len(DATA)))


def fetch(source, target, token="token", meanwhile=lambda server: None):
    async def run():
        server, listener = (
            transfer.TransferServer(source, "token"),
            socket.create_server(("127.0.0.1", 0)),
        )
        serving, slot = asyncio.create_task(server.serve(listener)), target.slots[1]
        peer = Peer(3, *listener.getsockname())
        asyncio.get_running_loop().call_later(0.05, meanwhile, server)
        try:
            await transfer.fetch(peer, token, Fetch(3, SNAPSHOT, True), slot.copy, slot.shared)
        finally:
            serving.cancel()

    asyncio.run(run())


def test_a_copy_waits_for_the_snapshot_and_has_all_its_bytes():
    source, target = SnapshotMemory(2), SnapshotMemory(2)
    fetch(source, target, meanwhile=lambda server: (take(source), server.note_change()))
    assert target.copies() == (Copy(3, SNAPSHOT),)
    assert [os.pread(fd, 4 * MIB, STAMP_BYTES) for fd in target.slots[1].copy] == [DATA, DATA]
    assert os.pread(target.slots[1].shared, 100, 0) == b"shared"


def test_without_the_token_there_is_no_copy():
    take(source := SnapshotMemory(1))
    with pytest.raises(PermissionError):
        fetch(source, target := SnapshotMemory(1), token="guess")
    assert target.allocated_bytes == 0


def test_a_copy_of_a_slot_that_a_rank_begins_to_overwrite_does_not_count(monkeypatch):
    source, target, read = SnapshotMemory(1), SnapshotMemory(1), transfer._read
    take(source)
    write_stamp(target.slots[1].copy[0], Stamp(Copy(3, Snapshot(0, 5, 10, 1)), 0, 0))

    async def read_while_a_rank_writes(reader, size):
        data = await read(reader, size)
        write_stamp(source.slots[1].own[0], None)
        return data

    monkeypatch.setattr(transfer, "_read", read_while_a_rank_writes)
    with pytest.raises(BROKEN):
        fetch(source, target)
    assert target.copies() == ()


def test_a_node_holds_a_snapshot_only_if_all_its_ranks_have_finished_it():
    take(memory := SnapshotMemory(2))
    assert memory.held() == (Copy(3, SNAPSHOT),)
    write_stamp(memory.slots[1].own[1], Stamp(Copy(3, Snapshot(0, 5, 10, 1)), 0, 0))
    assert memory.held() == ()


@contextlib.asynccontextmanager
async def serving(memory):
    listener = socket.create_server(("127.0.0.1", 0))
    task = asyncio.create_task(transfer.TransferServer(memory, "token").serve(listener))
    yield Holder(*listener.getsockname(), parts=(3,))
    task.cancel()


def test_spans_are_read_only_while_the_snapshot_is_there():
    take(source := SnapshotMemory(2))
    request = Fetch(3, SNAPSHOT, False, Span(1, STAMP_BYTES + 5, 2 * MIB))

    async def run():
        async with serving(source) as holder:
            with contextlib.closing(transfer.SpanReader("token")) as reader:
                for _ in range(2):
                    assert await reader.read(holder, request) == DATA[5 : 5 + 2 * MIB]
                write_stamp(source.slots[1].own[0], None)
                with pytest.raises(BROKEN):
                    await reader.read(holder, request)

    asyncio.run(run())


def test_a_part_comes_from_its_other_holder_if_the_first_has_gone(monkeypatch):
    monkeypatch.setattr(gathering, "FETCH_SECONDS", 0.2)
    take(source := SnapshotMemory(1))

    async def fetch_from(*holders):
        plan, target = Gathering(3, holders, is_in_place=True), SnapshotMemory(1)
        await gathering.Gatherer(SNAPSHOT, plan, target, "token").fetch_part()
        return target.held()

    async def run():
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            gone = Holder(*deaf.getsockname(), parts=(3,))
            async with serving(source) as holder:
                assert await fetch_from(gone, holder) == (Copy(3, SNAPSHOT),)
            with pytest.raises(gathering.OutOfReach, match="node 3's part of the snapshot"):
                await fetch_from(gone)

    asyncio.run(run())


def test_a_spare_keeps_its_whole_copy_until_the_next_one_is_whole():
    source, target, reports = SnapshotMemory(1), SnapshotMemory(1), asyncio.Queue()

    async def copy(spare, holder, snapshot):
        node = Peer(3, holder.host, holder.port)
        spare.follow(SnapshotOrder(0, round=Round(snapshot), copy_from=node))
        while not (result := (await reports.get()).round):
            pass
        return result.taken

    async def run():
        resources = NodeResources(target, None, reports.put_nowait, None, None)
        spare = SpareSnapshots(0, "token", resources)
        missed, later = replace(SNAPSHOT, number=9), replace(SNAPSHOT, number=11)  # in one slot
        async with serving(source) as holder:
            take(source)
            assert await copy(spare, holder, SNAPSHOT) == SNAPSHOT
            take(source, later)
            assert await copy(spare, holder, missed) is None
            assert target.files_with(3, SNAPSHOT)
            assert await copy(spare, holder, later) == later
            assert target.files_with(3, later)

    asyncio.run(run())


def test_memory_that_a_former_size_has_left_in_other_files_is_not_counted_on_and_is_freed():
    take(memory := SnapshotMemory(1))
    slot, sizes = memory.slots[1], [Size(own=MIB, shared=8 * MIB)]
    assert MIB <= slot.reusable_bytes(sizes, has_peer=True) < 1.1 * MIB
    write_stamp(slot.own[0], Stamp(Copy(3, SNAPSHOT), STAMP_BYTES, MIB))
    slot.trim(sizes)
    assert memory.allocated_bytes < 1.1 * MIB
    assert os.pread(slot.own[0], MIB, STAMP_BYTES) == DATA[:MIB]


def test_replicated_state_is_needed_once_for_a_node_and_is_not_copied():
    assert room.needed_bytes([Size(own=1, shared=100)] * 4, has_peer=True) == 2 * (100 + 4 + 4)


@pytest.mark.parametrize(
    ("free", "allocated", "standbys", "has_run_out", "objection"),
    [
        (1250, 0, 0, False, None),
        (1200, 0, 0, False, "51 MiB too little memory"),
        (1200, 0, 50, False, None),
        (1, 1000, 0, False, None),
        (9999, 1000, 0, True, "has run out of memory before"),
    ],
)
def test_snapshots_leave_headroom_and_outrank_standbys(
    free, allocated, standbys, has_run_out, objection
):
    use = room.MemoryUse(free * MIB, 1000 * MIB, allocated * MIB, standbys * MIB, has_run_out)
    found = room.objection(1000 * MIB, use, has_checkpoints=True)
    assert objection in found if objection else found is None
