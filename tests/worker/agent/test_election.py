"""Whom an agent in pod 1 follows, and when it runs the coordinator itself."""

from dataclasses import replace
from pathlib import Path

import pytest

from rankwise.agent.election import SUCCESSOR_SECONDS, Election
from rankwise.agent.settings import Settings
from rankwise.protocol.config import JobConfig
from rankwise.protocol.history import History, Policy
from rankwise.protocol.identity import Assignment, NodePosition
from rankwise.protocol.messages import Action, Order, Succession, Welcome
from rankwise.protocol.roster import Roster, Vacancy
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.voters import Contact, Voters

PODS = [Contact(pod, 0, f"10.0.0.{pod}", 1) for pod in range(3)]
ROSTER = Roster(2, 2, spares=1)
ORDER = Order(Action.STOP, History(), 5, 3, voters=Voters(PODS[0], 1, current=tuple(PODS)))
CANDIDATE = Welcome(0, pod=2, has_quorum=False, former=PODS[0])


@pytest.fixture
def election():
    """It has last heard from the coordinator in pod 0 at the time 0."""
    settings = Settings(JobConfig(()), NodePosition(1, 2, 1), "", "service", 1, Path())
    election = Election(settings, Policy(roster=ROSTER), PODS[1])
    election.note_welcome(Welcome(0, term=1), 0)
    election.note_order(ORDER, 0)
    return election


def test_it_neither_stands_nor_joins_a_candidate_before_its_lease_has_run_out(election):
    for now, is_free in (LEASE_SECONDS - 0.1, False), (LEASE_SECONDS, True):
        assert (election.accepts(CANDIDATE, now), election.should_host(now)) == (is_free, is_free)


def test_a_candidates_messages_do_not_renew_the_promise(election):
    election.note_welcome(CANDIDATE, 20)
    election.note_message(21)
    assert (election.silent_seconds(22), election.follows_candidate) == (22, True)


@pytest.mark.parametrize(
    "welcome", [Welcome(0, pod=2, term=2), replace(CANDIDATE, has_former_ended=True)]
)
def test_it_joins_a_later_term_or_the_heir_of_an_ended_coordinator_at_once(election, welcome):
    assert election.accepts(welcome, 1)


def test_an_appointment_counts_at_once_only_if_the_coordinator_is_listed_as_vacant(election):
    appointed = replace(ROSTER, coordinator=1)
    election.note_own_policy(Policy(roster=appointed))
    assert not election.should_host(1)
    election.note_own_policy(Policy(roster=replace(appointed, vacancies=(Vacancy((0,), 1),))))
    assert election.should_host(1)


def test_the_successor_starts_at_once_and_the_other_voters_only_if_it_does_not(election):
    election.note_order(replace(ORDER, successor=PODS[2]), 1)
    assert [election.should_host(1 + wait) for wait in (0, SUCCESSOR_SECONDS)] == [False, True]
    election.succession = Succession(History())
    election.note_order(replace(ORDER, successor=PODS[1]), 1)
    assert election.should_host(1)


def test_it_goes_back_to_pod_0_for_good_if_the_operator_was_rolled_back(election):
    own, fixed = Welcome(0, pod=1, term=2), Welcome(incarnation=1)
    assert election.prefers(fixed, own, 1)
    election.note_welcome(fixed, 1)
    assert (election.should_host(100), election.follows_candidate) == (False, False)


def test_an_edit_that_came_through_the_coordinator_outlives_it(election):
    edited = Policy(max_restarts=9, roster=replace(ROSTER, nodes=5, generation=2))
    election.note_order(replace(ORDER, policy=edited), 1)
    election.note_own_policy(Policy(max_restarts=1, roster=replace(ROSTER, generation=1)))
    assert (election.news().max_restarts, election.news().roster.nodes) == (9, 5)


def test_it_stops_repeating_a_vacancy_once_an_attempt_has_begun_with_a_pod_there(election):
    election.note_own_policy(Policy(roster=replace(ROSTER, vacancies=(Vacancy((2, 3), 1),))))
    assignment = Assignment(2, 1, {"2": 1})
    election.note_order(
        replace(ORDER, action=Action.RUN, history=History(1), assignment=assignment), 1
    )
    assert election.news().roster.vacancies == (Vacancy((3,), 1),)
