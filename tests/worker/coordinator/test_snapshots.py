"""The coordinator's decisions on snapshots, against a model of nodes with slow, uneven messages."""

import collections
import random
from dataclasses import replace

import pytest

from rankwise.coordinator.snapshots.pace import Pace
from rankwise.coordinator.snapshots.peers import copy_sources
from rankwise.coordinator.snapshots.planner import PlannedStop, SnapshotPlanner
from rankwise.coordinator.snapshots.restore import RestoreChooser
from rankwise.coordinator.work import Warnings
from rankwise.protocol.config import CheckpointConfig
from rankwise.protocol.snapshots import (
    Checkpoint,
    Copy,
    Ending,
    Listing,
    Peer,
    RoundResult,
    Snapshot,
    SnapshotOrder,
    SnapshotReport,
    WriteResult,
)
from rankwise.protocol.timing import SNAPSHOT_SHARE
from rankwise.protocol.work import LatestCheckpoint, Source

TICKS_PER_STEP, TICK_SECONDS = 20, 0.02


class Node:
    """An agent with its ranks. A slot is empty from the start of a copy into it until its end."""

    def __init__(self, job, index):
        self.job, self.index = job, index
        self.own, self.copy = [None, None], [None, None]
        self.order, self.inbox, self.outbox = (
            SnapshotOrder(0),
            collections.deque(),
            collections.deque(),
        )
        self.report = SnapshotReport(0, Peer(index, "", 0), call=0, replicas=("",), step=0)
        self.step, self.answered, self.parked_at = 0, 0, None
        self.taking = self.writing = None

    @property
    def is_parked(self):
        return self.parked_at and self.parked_at == self.order.round and not self.order.ending

    def send(self, **changes):
        self.report = replace(self.report, step=self.step, **changes)
        self.outbox.append(self.report)

    def receive(self, order):
        if order.round != self.order.round:
            self.taking = None
        self.order, ordered = order, order.round and order.round.snapshot
        if ordered and ordered.number > self.answered and ordered.step <= self.step:
            self.answered = ordered.number
            self.send(round=RoundResult(ordered.number))

    def commit(self):
        self.step += 1
        if (ordered := self.order.round) and ordered.snapshot.step == self.step:
            self.taking, self.answered = ordered.snapshot, ordered.snapshot.number
            self.own[self.taking.slot] = None
            self.parked_at = ordered if ordered.is_final else None

    def work(self):
        """One small piece of the copy into a slot, of the peer's copy, or of a write."""
        if (snapshot := self.taking) and not self.own[snapshot.slot]:
            self.own[snapshot.slot] = snapshot
        elif snapshot and self.copy[snapshot.slot]:
            self.copy[snapshot.slot] = None
        elif (
            snapshot
            and self.job.nodes[source := self.order.copy_from.node].own[snapshot.slot] == snapshot
        ):
            self.copy[snapshot.slot], self.taking = Copy(source, snapshot), None
            step_seconds = TICKS_PER_STEP * TICK_SECONDS
            self.send(round=RoundResult(snapshot.number, snapshot, 0.0001, step_seconds))
        if (write := self.order.write) and self.job.dice.random() < self.job.write_chance:
            result = WriteResult(write.snapshot.key, write.has_all_parts and self.index == 0)
            if result != self.report.write:
                self.job.read_at_write.append((write.snapshot, self.own[write.snapshot.slot]))
                self.send(write=result)

    def report_after_failure(self):
        held = tuple(Copy(self.index, snapshot) for snapshot in self.own if snapshot)
        copies = tuple(filter(None, self.copy))
        return SnapshotReport(1, self.report.address, held, copies)


class Job:
    def __init__(self, seed, folder=None, chance=None):
        self.dice = dice = random.Random(seed)
        self.chance = chance or dice.choice([1, 0.5, 0.1, 0.03])  # that a message moves in a tick
        self.write_chance = dice.choice([0.5, 0.01])
        self.config, self.now, self.read_at_write = CheckpointConfig(folder, 3), 0.0, []
        self.nodes = [Node(self, index) for index in range(dice.randint(2, 4))]
        self.planner, self._sent = SnapshotPlanner(self.config, Warnings()), {}
        self.planner.begin_attempt(0, dict.fromkeys(range(len(self.nodes))), None)
        self._ticks = [0] * len(self.nodes)
        for node in self.nodes:
            node.send()

    def tick(self):
        self.now += TICK_SECONDS
        for node in self.nodes:
            if node.outbox and self.dice.random() < self.chance:
                self.planner.update(node.index, node.outbox.popleft())
            if node.inbox and self.dice.random() < self.chance:
                node.receive(node.inbox.popleft())
            node.work()
            # A collective in each step keeps the nodes within one step of each other.
            is_ahead = any(
                other.step < node.step or (other.is_parked and other.step <= node.step)
                for other in self.nodes
            )
            if not (is_ahead or node.order.ending):
                self._ticks[node.index] += self.dice.choice([1, 1, 1, 0])
                if self._ticks[node.index] >= TICKS_PER_STEP:
                    self._ticks[node.index] = 0
                    node.commit()
        self.planner.advance(self.now)
        for node in self.nodes:
            if (order := self.planner.order(node.index)) != self._sent.get(node.index):
                self._sent[node.index] = order
                node.inbox.append(order)

    def restored_step(self, lost=None):
        """What the next attempt would go on from, if this one ended now and lost that node."""
        reports = {node.index: node.report_after_failure() for node in self.nodes}
        if lost is not None:
            reports[lost] = SnapshotReport(1)
        chosen = RestoreChooser(self.config, Warnings()).from_memory(reports)
        return chosen.snapshot.step if chosen else None


@pytest.mark.parametrize("seed", range(12))
def test_at_any_moment_a_snapshot_survives_the_loss_of_any_node(seed):
    job = Job(seed, folder="/volume")
    for _ in range(1200):
        job.tick()
        if job.planner.snapshot_step:
            assert job.restored_step(lost=job.dice.randrange(len(job.nodes))) is not None
    assert job.planner.snapshot_step
    assert all(ordered == in_slot for ordered, in_slot in job.read_at_write)


@pytest.mark.parametrize("seed", range(4))
def test_with_a_snapshot_at_every_step_a_crash_repeats_at_most_one(seed):
    job = Job(seed, chance=1)
    for _ in range(600):
        job.tick()
        if (finished := max(node.step for node in job.nodes)) >= 2:
            assert finished - job.restored_step() <= 1
    assert finished > 15


@pytest.mark.parametrize("seed", range(20))
def test_a_planned_stop_ends_with_all_ranks_at_the_step_of_the_last_checkpoint(seed):
    job = Job(seed, folder="/volume")
    for _ in range(job.dice.randrange(200, 500)):
        job.tick()
    job.planner.stop(PlannedStop(job.now + 30, leaving={0, 1, 2, 3}))
    while job.planner.is_finishing:
        job.tick()
        assert job.now < 100
    assert job.planner.order(0).ending == Ending.SAVED
    assert {node.step for node in job.nodes} == {job.planner.checkpoint.step}


def test_ranks_that_take_no_step_in_a_planned_stop_write_the_snapshot_that_they_have():
    job = Job(0, folder="/volume", chance=1)
    job.write_chance = 1
    while (job.planner.snapshot_step or 0) < 5:
        job.tick()
    assert job.planner.checkpoint.step == 1
    for node in job.nodes:
        node.commit = lambda: None
    job.planner.stop(PlannedStop(job.now + 1, leaving={0, 1, 2, 3}))
    while job.planner.is_finishing:
        job.tick()
    assert job.planner.checkpoint.step == job.planner.snapshot_step
    assert job.planner.order(0).ending == Ending.UNSAVED


@pytest.mark.parametrize(("leaving", "ending"), [({1}, Ending.SAVED), ({0, 1}, Ending.UNSAVED)])
def test_without_a_path_a_stop_is_saved_only_if_the_copies_stay(leaving, ending):
    job = Job(0, chance=1)
    while not job.planner.snapshot_step:
        job.tick()
    job.planner.stop(PlannedStop(job.now + 30, leaving))
    while job.planner.is_finishing:
        job.tick()
    assert job.planner.order(0).ending == ending


def test_a_restored_snapshot_is_never_written_into_its_former_folder():
    planner = SnapshotPlanner(CheckpointConfig("/job"), Warnings())
    held = (Copy(0, Snapshot(0, 1, 7, 0, nodes=1)),)
    planner.begin_attempt(1, {0: None}, None)
    planner.update(0, SnapshotReport(1, held=held, call=0, replicas=("",), step=8))
    planner.advance(0)
    assert planner.order(0).write.folder == "/job/step-7-attempt-1"


@pytest.mark.parametrize(("pause_share", "interval"), [(0.5, 1), (2.5, 3), (99.5, 100)])
def test_the_pace_follows_the_pause(pause_share, interval):
    pace = Pace(nodes=2)
    pace.note_taken(
        [RoundResult(1, None, pause_share * SNAPSHOT_SHARE, 1), RoundResult(1, None, 0, 1)]
    )
    assert pace.next_step(last_snapshot=50, current=50) == 50 + interval


@pytest.mark.parametrize("machines", ["ab", "aabb", "abab", "aabbc", "abcabcabc", "aaa", "aaab"])
def test_each_node_holds_one_copy_from_another_machine_where_possible(machines):
    sources = copy_sources(dict(enumerate(machines)))
    assert sorted(sources) == sorted(sources.values()) == list(range(len(machines)))
    assert all(node != source for node, source in sources.items())
    if 2 * max(map(machines.count, machines)) <= len(machines):
        assert all(machines[node] != machines[source] for node, source in sources.items())


def checkpoints(*steps):
    return tuple(Checkpoint(f"/job/{step}", Snapshot(0, step, step, 0)) for step in steps)


WRITTEN = LatestCheckpoint(0, 20, "")


@pytest.mark.parametrize(
    ("listing", "expected", "folder", "problem", "warning"),
    [
        (Listing(checkpoints(20, 10)), WRITTEN, "/job/20", None, None),
        (Listing(checkpoints(10)), WRITTEN, "/job/10", None, "step 20 is no longer in"),
        (Listing(checkpoints(10), skipped=("foreign",)), None, "/job/10", None, "foreign"),
        (Listing(), None, None, None, None),
        (Listing(), WRITTEN, None, None, "step 20 is no longer in"),
        (Listing(skipped=("damaged",)), WRITTEN, None, "no checkpoint in /job can be", "damaged"),
        (Listing(problem="I/O error"), WRITTEN, None, "cannot look for checkpoints", None),
    ],
)
def test_a_checkpoint_is_never_passed_over_silently(listing, expected, folder, problem, warning):
    warnings = Warnings()
    restore = RestoreChooser(CheckpointConfig("/job"), warnings).from_volume(listing, expected)
    assert (restore.folder, restore.source) == (
        folder,
        Source.CHECKPOINT if folder else Source.NOTHING,
    )
    assert problem in restore.problem if problem else not restore.problem
    assert warning in warnings["CheckpointSkipped"].message if warning else not warnings


@pytest.mark.parametrize(
    ("own", "folder"), [(checkpoints(30, 20, 10), "/job/20"), (checkpoints(30), None)]
)
def test_two_failures_at_the_restored_step_go_back_only_if_there_is_an_earlier_checkpoint(
    own, folder
):
    chooser = RestoreChooser(CheckpointConfig("/job"), Warnings())
    snapshot = Snapshot(0, 30, 30, 0, nodes=1)
    reports = {0: SnapshotReport(1, held=(Copy(0, snapshot),), listing=Listing(own))}
    for is_stuck in (True, False, True):
        chooser.note_end(snapshot, is_stuck, reports)
        assert chooser.from_memory(reports)
    chooser.note_end(snapshot, True, reports)
    assert bool(chooser.from_memory(reports)) == (folder is None)
    assert chooser.from_volume(Listing(own), None).folder == (folder or "/job/30")
