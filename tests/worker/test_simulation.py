"""What holds whatever goes wrong, over seeded random histories."""

import random

import pytest

from rankwise.protocol.messages import Phase
from tests.support.simulation import World

HARMLESS = [World.reset, World.blip]
CRASHES = [World.crash, World.crash_together]
LOSSES = [World.partition, World.abandon, World.kill, World.evict]


def play(seed, kinds):
    dice, world = random.Random(-seed), World(seed)
    outcome = world.run(dice.choices(kinds, k=dice.randint(1, 12)), seconds=2000)
    history, policy = outcome.history, world.policy
    if outcome.phase == Phase.SUCCEEDED:
        assert {(history.attempt, node) for node in range(world.nodes)} <= world.finished
    elif history.last_failure.is_disruption:
        assert history.disruptions == policy.max_disruptions
    else:
        assert history.restarts == policy.max_restarts
    without_verdict = history.attempt - history.restarts - history.disruptions
    assert 0 <= without_verdict <= len(world.restarted_on_request)
    assert history.attempt >= max((attempt for attempt, _ in world.started), default=0)
    assert history.restarts <= min(policy.max_restarts, len(world.crashed))
    assert history.disruptions <= policy.max_disruptions
    return world, outcome


@pytest.mark.parametrize("seed", range(20))
def test_resets_and_blips_restart_nothing(seed):
    _, outcome = play(seed, HARMLESS)
    assert (outcome.phase, outcome.history.attempt) == (Phase.SUCCEEDED, 0)


@pytest.mark.parametrize("seed", range(30))
def test_each_crashed_attempt_is_counted_once(seed):
    world, outcome = play(seed, HARMLESS + CRASHES)
    assert [failure.attempt for failure in outcome.history.failures] == sorted(world.crashed)
    assert (outcome.phase == Phase.FAILED) == (len(world.crashed) > world.policy.max_restarts)


@pytest.mark.parametrize("seed", range(150))
def test_lost_nodes_leave_one_live_attempt_exact_counts_and_an_end(seed):
    play(seed, HARMLESS + CRASHES + LOSSES)


@pytest.mark.parametrize("seed", range(20))
def test_a_requested_restart_gives_no_verdict_and_spends_nothing(seed):
    world, outcome = play(seed, [*HARMLESS, World.request_restart])
    assert (outcome.phase, outcome.history.failures) == (Phase.SUCCEEDED, ())
    # The last request may have come just as the ranks finished.
    assert world.restarted_on_request - {outcome.history.attempt} == set(
        range(outcome.history.attempt)
    )


@pytest.mark.parametrize("seed", range(50))
def test_requested_restarts_mix_with_every_fault(seed):
    play(seed, [*HARMLESS, *CRASHES, *LOSSES, World.request_restart, World.request_restart])
