"""What holds whatever goes wrong, over seeded random histories. world.py checks every event."""

import collections

import pytest

from rankwise_operator.plan import objects
from tests.simulation import faults
from tests.simulation.faults import CRASHES, HARMLESS, LOSSES, MOVES, RESIZES
from tests.simulation.world import World

ON_PURPOSE = [faults.request_restart, faults.suspend_and_resume]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--seeds")))


resizable = pytest.mark.parametrize("world", ["rigid", "elastic"], indirect=True)


@pytest.fixture(params=["fixed", "rigid", "elastic"])
def world(request, seed, monkeypatch):
    """An elastic job has spares, or a `minNodes` below its size, or both. A rigid one has neither.

    In a fixed one the coordinator cannot leave pod 0, as in the jobs of release 0.1.0.
    """
    if request.param == "fixed":
        monkeypatch.setattr(objects, "has_movable_coordinator", lambda _: False)
    return World(seed, is_elastic=request.param == "elastic")


def play(world, kinds):
    dice = world.random
    status = world.run(dice.choices(kinds, k=dice.randint(1, 12)), seconds=4000)
    world.delete_pods_of_finished_job()
    policy = world.policy
    if status.phase == "Succeeded":
        # It may be an earlier attempt, whose node 0 was cut off before it could say so.
        finished = collections.Counter((attempt, one.nodes) for attempt, one in world.finished)
        assert any(count == nodes for (_, nodes), count in finished.items()), world.thrown
    elif "ended before starting a rank" in status.message:
        pass  # the limits were applied to pods, which no counter shows
    elif status.failures[-1].verdict().is_disruption:
        assert status.disruptions == policy["maxDisruptions"], world.thrown
    else:
        assert status.restarts == policy["maxRestarts"], world.thrown
    assert status.restarts <= policy["maxRestarts"]
    assert status.disruptions <= policy["maxDisruptions"]
    return status


def test_harmless_faults_restart_nothing(world):
    status = play(world, HARMLESS)
    assert (status.phase, status.attempt) == ("Succeeded", 0), world.thrown


def test_each_crashed_attempt_is_counted_once(world):
    status = play(world, HARMLESS + CRASHES)
    limit = world.policy["maxRestarts"]
    assert status.restarts == min(len(world.crashed), limit)
    assert (status.phase == "Failed") == (len(world.crashed) > limit)
    # A termination message holds only the last verdict, so the operator may have missed others.
    recorded = {failure.attempt for failure in status.failures}
    assert recorded <= world.crashed
    assert max(recorded, default=None) == max(world.crashed, default=None)


def test_lost_nodes_leave_one_live_attempt_exact_counts_and_an_end(world):
    status = play(world, HARMLESS + CRASHES + LOSSES)
    grown = world.stopped_on_purpose - {failure.attempt for failure in status.failures}
    assert world.is_elastic or not grown
    assert (status.attempt or 0) == status.restarts + status.disruptions + len(grown), world.thrown


def test_faults_at_a_jobs_end_run_nothing_twice(world, seed):
    late = [faults.delete_all_pods_in_an_outage, faults.cut_off_node_0_in_its_last_checkpoint]
    play(world, [late[seed % 2], faults.reset_connection])


def test_a_stop_on_purpose_gives_no_verdict_and_spends_nothing(world):
    status = play(world, [faults.reset_connection, *ON_PURPOSE])
    assert (status.phase, status.failures) == ("Succeeded", []), world.thrown
    for told in (one for one in world.servers if one.failures_before_suspension is not None):
        assert len(told.coordinator.history.failures) == told.failures_before_suspension


def test_stops_on_purpose_mix_with_every_fault(world):
    play(world, HARMLESS + CRASHES + LOSSES + 2 * [*ON_PURPOSE, faults.requeue_soon])


def test_the_loss_of_spares_disturbs_nothing(seed):
    world = World(seed, is_elastic=True)
    world.edit(minNodes=None, spareNodes=world.random.randint(1, 4))
    status = play(world, [faults.lose_spare, faults.reset_connection, faults.fill_quota])
    assert (status.phase, status.attempt) == ("Succeeded", 0), world.thrown


@resizable
def test_a_resize_gives_no_verdict_and_spends_nothing(world):
    status = play(world, [*RESIZES, faults.reset_connection, faults.operator_outage])
    assert (status.phase, status.failures) == ("Succeeded", []), world.thrown


@resizable
def test_a_moving_coordinator_leaves_one_live_attempt_and_an_end(world):
    play(
        world, [*MOVES, *CRASHES, faults.operator_outage, faults.operator_cannot_reach_coordinator]
    )


@resizable
def test_resizes_and_a_moving_coordinator_mix_with_every_fault(world):
    play(world, HARMLESS + CRASHES + LOSSES + ON_PURPOSE + 2 * (MOVES + RESIZES))


@resizable
def test_holds_and_revisions_mix_with_every_fault(world):
    faults.hold_after_the_last_restart(world, None)
    waits = [faults.hold_after_the_last_restart, faults.wait_for_a_fetch]
    play(world, HARMLESS + LOSSES + MOVES + RESIZES + waits + 6 * (CRASHES + ON_PURPOSE))
