"""The coordinator's decisions on snapshots when pods change nodes, and when the size changes."""

import random
from dataclasses import replace

import pytest

from rankwise.coordinator.snapshots import planner as limits
from rankwise.coordinator.snapshots.planner import PlannedStop, SnapshotPlanner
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
    SnapshotReport,
    WriteResult,
)
from rankwise.protocol.work import LatestCheckpoint, Source


class Pod:
    def __init__(self):
        self.own, self.copy, self.report = [None, None], [None, None], None


class Job:
    """Pods that follow their orders at once. Each attempt has a coordinator that knows nothing."""

    def __init__(self, pods, is_replicated=False, folder=None):
        self.pods = {index: Pod() for index in range(pods)}
        self.is_replicated, self.config = is_replicated, CheckpointConfig(folder)
        self.attempt, self.now, self.step = -1, 0.0, 0

    def begin(self, *running, silent=(), expected=None, listing=Listing()):  # noqa: B008
        """`running` has the pod of each node. Returns what the attempt restores, if it can tell."""
        self.attempt, self.running, self.warnings = self.attempt + 1, running, Warnings()
        self.planner = SnapshotPlanner(self.config, self.warnings)
        self.planner.begin_attempt(self.attempt, dict(enumerate(map(str, running))), expected)
        self.planner.set_spares({pod: str(pod) for pod in self.pods if pod not in running})
        for index, pod in self.pods.items():
            node = running.index(index) if index in running else index
            held, copies = tuple(filter(None, pod.own)), tuple(filter(None, pod.copy))
            pod.report = SnapshotReport(self.attempt, Peer(node, "pod", index), held, copies)
            if index not in silent:
                self.send(index, listing=listing)
        return self.restore()

    def send(self, index, **changes):
        report = self.pods[index].report = replace(self.pods[index].report, **changes)
        if index in self.running:
            self.planner.update(self.running.index(index), report)
        else:
            self.planner.update_spare(index, report)

    def advance(self, seconds=0.0):
        self.now += seconds
        self.planner.advance(self.now)

    def restore(self, seconds=0.0):
        self.advance(seconds)
        if not (restore := self.planner.order(0).restore):
            return None
        snapshot = restore.snapshot
        self.step = snapshot.step if snapshot else 0
        for node, index in enumerate(self.running):
            if plan := self.planner.order(node).gathering:
                for holder in plan.holders:
                    pod = self.pods[holder.port]
                    assert {Copy(part, snapshot) for part in holder.parts} <= {*pod.own, *pod.copy}
                assert any(plan.part in holder.parts for holder in plan.holders)
                if plan.is_in_place:
                    former = self.pods[index].own[snapshot.slot]
                    assert not former or former.snapshot != snapshot
                    self.pods[index].own[snapshot.slot] = Copy(node, snapshot)
        return restore

    def become_ready(self, **changes):
        for index in self.running:
            self.send(index, call=0, replicas=("",), step=self.step, **changes)
        self.advance()

    def take(self, only=None):
        """Takes the ordered snapshot. With `only`, the other nodes get no further than erasing."""
        self.become_ready()
        snapshot = replace(self.planner.order(0).round.snapshot, is_replicated=self.is_replicated)
        for node, index in enumerate(self.running):
            is_taken = only is None or node in only
            self.pods[index].own[snapshot.slot] = Copy(node, snapshot) if is_taken else None
        if only is None:
            self.step = snapshot.step
            for node, index in enumerate(self.running):
                if source := self.planner.order(node).copy_from:
                    self.pods[index].copy[snapshot.slot] = Copy(source.node, snapshot)
                self.send(index, round=RoundResult(snapshot.number, snapshot, 0, 1), step=self.step)
            self.advance()
        return snapshot

    def back_up(self, index):
        snapshot = self.planner.spare_order(index).round.snapshot
        self.pods[index].own[snapshot.slot] = Copy(0, snapshot)
        self.send(index, round=RoundResult(snapshot.number, snapshot))
        self.advance()


def trained(nodes, pods, **options):
    job = Job(pods, **options)
    job.begin(*range(nodes))
    job.take(), job.take()
    return job


@pytest.mark.parametrize("seed", range(30))
def test_no_whole_snapshot_is_lost_through_swaps_resizes_and_failures_in_between(seed):
    dice, job = random.Random(seed), trained(3, pods=5)
    newest, has_copies = job.step, True
    for _ in range(30):
        if has_copies and dice.random() < 0.5:
            job.pods[dice.choice(job.running)], has_copies = Pod(), False
        running = dice.sample(sorted(job.pods), dice.choice([len(job.running), 1, 2, 3, 4]))
        assert job.begin(*running).snapshot.step == newest
        for _ in range(dice.choice([0, 0, 1, 2])):
            newest, has_copies = job.take().step, len(running) > 1
        job.take(only=range(1, len(running)))
        for index in job.pods.keys() - set(running):  # as the operator removes a surplus pod
            if not job.planner.needs_spare(index) or not job.planner.spare_order(index).uses_memory:
                job.pods[index] = Pod()


def test_surplus_pods_are_needed_until_the_new_size_has_a_whole_snapshot():
    job = trained(4, pods=5)
    assert job.begin(0, 1).source == Source.PEER
    job.become_ready()
    assert [job.planner.needs_spare(pod) for pod in (2, 3, 4)] == [True, True, False]
    job.take()
    assert [job.planner.needs_spare(pod) for pod in (2, 3, 4)] == [False] * 3
    assert not job.planner.spare_order(2).uses_memory
    assert job.planner.order(0).gathering is None


def test_a_silent_spare_holds_up_only_a_restore_that_may_need_it():
    job = trained(4, pods=5)
    step = job.step
    assert job.begin(0, 1, 2, 3, silent=[4]).source == Source.MEMORY
    job.take(), job.take()
    assert job.begin(0, 1, silent=[2, 3, 4]) is None
    job.send(2), job.send(3)
    assert job.restore().snapshot.step > step


def test_a_spare_that_stays_silent_or_absent_is_given_up():
    job = trained(4, pods=4)
    assert job.begin(0, 1, silent=[2, 3]) is None
    assert job.restore(limits.SILENT_SPARE_SECONDS).source == Source.NOTHING
    del job.pods[2], job.pods[3]
    assert job.begin(0, 1) is None
    assert job.restore(limits.ABSENT_SPARE_SECONDS).source == Source.NOTHING


@pytest.mark.parametrize(
    ("is_replicated", "running", "source"),
    [
        (True, [0, 3], Source.PEER),
        (False, [0, 3], Source.NOTHING),
        (True, [0, 3, 4], Source.NOTHING),
    ],
)
def test_a_resized_ddp_job_needs_only_one_part(is_replicated, running, source):
    job = trained(3, pods=5, is_replicated=is_replicated)
    del job.pods[1], job.pods[2]
    job.begin(*running)
    assert job.restore(limits.ABSENT_SPARE_SECONDS).source == source


def test_a_snapshot_of_another_size_is_not_written_from_the_ranks_files():
    job = trained(3, pods=3, folder="/job")
    job.begin(0, 1)
    job.become_ready()
    assert job.planner.order(0).write is None
    taken = job.take()
    assert job.planner.order(0).write.snapshot == taken


def test_without_room_at_the_new_size_the_old_snapshot_stays_until_a_checkpoint_is_whole():
    job = trained(3, pods=3, folder="/job")
    job.begin(0, 1)
    job.become_ready(no_room="keeps no snapshots")
    order = job.planner.order(0)
    assert (order.uses_memory, order.keeps_restored) == (False, True)
    assert job.planner.needs_spare(2)
    job.become_ready(write=WriteResult(order.write.snapshot.key, is_whole=True))
    assert not job.planner.order(0).keeps_restored
    assert not job.planner.needs_spare(2)


def test_a_lone_node_trains_on_without_its_spare_but_waits_for_it_before_it_leaves():
    job = trained(1, pods=2)
    job.planner.stop(PlannedStop(job.now + 10, {0}))
    final = job.take()
    assert job.planner.order(0).ending is None
    job.back_up(1)
    assert job.planner.order(0).ending == Ending.SAVED
    del job.pods[0]
    restore = job.begin(1)
    assert (restore.source, restore.snapshot) == (Source.MEMORY, final)


def test_a_lone_node_stops_waiting_for_a_spare_that_has_gone():
    job = trained(1, pods=2)
    job.planner.stop(PlannedStop(job.now + 10, {0}))
    job.take()
    job.planner.set_spares({})
    job.advance()
    assert job.planner.order(0).ending == Ending.UNSAVED
    assert job.planner.spare_order(1).uses_memory, "it may come back, with the only copy"


def test_a_checkpoint_that_is_newer_than_a_spares_copy_wins():
    job = trained(1, pods=2, folder="/job")
    job.back_up(1)
    newer = Snapshot(0, 50, 50, 0, nodes=1)
    del job.pods[0]
    listing = Listing((Checkpoint("/job/50", newer),))
    assert job.begin(1, expected=LatestCheckpoint(0, 50, ""), listing=listing).folder == "/job/50"
