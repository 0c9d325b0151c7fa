"""Spares, changes of size and the hand-over, in one coordinator with well-behaved agents."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rankwise.coordinator import server
from rankwise.coordinator.announcements import RELEASE_SECONDS
from rankwise.coordinator.sizing import GATHER_SECONDS, WARM_UP_SECONDS, assign
from rankwise.coordinator.state import Coordinator
from rankwise.protocol.history import PROGRESS_SECONDS, History, Policy
from rankwise.protocol.messages import Action, Join, NodeState, Silence, Store
from rankwise.protocol.roster import Predecessor, Roster, Vacancy
from rankwise.protocol.timing import BATCH_SECONDS, LEASE_SECONDS, fence_seconds
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.protocol.voters import Contact


class Job:
    """Each agent follows orders at once, and has a machine to itself. Time passes in quarters."""

    def __init__(self, nodes, min_nodes=None, spares=0, present=None, **policy):
        pods = range(nodes + spares)
        absent = Vacancy(tuple(pod for pod in pods if pod not in (present or pods)))
        self.roster = Roster(nodes, min_nodes or nodes, spares, vacancies=(absent,))
        self.policy, self.now, self.states = Policy(**policy, roster=self.roster), 0.0, {}
        self.coordinator = Coordinator(
            nodes, self.policy, History(), replaces_pods=True, contact=self.contact(0, 0)
        )
        for pod in present or pods:
            self.add(pod)

    @staticmethod
    def contact(pod, incarnation):
        return Contact(pod, incarnation, f"10.0.0.{pod}", 1, f"machine-{pod}")

    @property
    def pods(self):
        """The running attempt's, by node."""
        order = self.coordinator.order()
        return order.assignment.pods if order.action == Action.RUN else None

    @property
    def history(self):
        return self.coordinator.history

    def add(self, pod, incarnation=0, **state):
        contact = self.contact(pod, incarnation)
        self.states[pod] = NodeState(store=Store(pod), **{"has_standbys": True} | state)
        name = f"{pod}-{incarnation}"
        join = Join(pod, incarnation, name, self.states[pod], History(), contact.machine)
        assert self.coordinator.join(replace(join, contact=contact), self.now) is None
        self.settle()

    def says(self, pod, **state):
        self.states[pod] = replace(self.states[pod], **state)
        self.coordinator.update(pod, self.states[pod], self.now)
        self.settle()

    def delete(self, pod):
        self.says(pod, leaving_in=30, failure=Verdict(Cause.DISRUPTED, node_index=pod))
        del self.states[pod]
        self.coordinator.disconnect(pod)

    def crash(self, pod, cause=Cause.EXCEPTION):
        self.says(pod, failure=Verdict(cause, node_index=pod, node_name=f"machine-{pod}"))

    def scale(self, nodes):
        generation = self.roster.generation + 1
        self.roster = replace(self.roster, nodes=nodes, min_nodes=nodes, generation=generation)
        self.coordinator.follow(replace(self.policy, roster=self.roster))

    def settle(self):
        order = None
        while order != (order := self.coordinator.order()):
            for pod, state in self.states.items():
                if order.history.attempt > state.attempt:
                    state = replace(state, attempt=order.history.attempt, failure=None)
                runs = order.action == Action.RUN and order.assignment.node_of(pod) is not None
                is_asked = (order.asked_to_leave or "").startswith(f"{pod}-")
                self.states[pod] = replace(
                    state,
                    busy=runs,
                    finished_triage=order.triage,
                    leaving_in=0 if is_asked else state.leaving_in,
                    voters_version=order.voters.version if order.voters else (),
                )
                self.coordinator.update(pod, self.states[pod], self.now)

    def passes(self, seconds):
        for _ in range(round(4 * seconds)):
            self.now += 0.25
            self.coordinator.observer_heartbeat(self.now)
            for pod in self.states:
                self.coordinator.heartbeat(pod, self.now)
            self.coordinator.tick(self.now)
            self.settle()
        return self


def test_a_job_does_not_wait_for_its_spare_or_for_any_one_pod():
    assert Job(2, spares=1, present=[0, 1]).pods == [0, 1]
    assert Job(2, spares=1, present=[0, 2]).pods == [0, 2]


def test_a_spare_takes_the_node_of_a_deleted_pod_at_once():
    job = Job(3, spares=1).passes(1)
    job.delete(1)
    assert (job.pods, job.history.disruptions) == ([0, 3, 2], 1)
    job.crash(3)
    assert (job.history.last_failure.node_index, job.history.last_failure.pod_index) == (1, 3)


def test_a_spare_takes_over_from_a_silent_pod_only_once_its_ranks_must_have_stopped():
    job = Job(2, spares=1).passes(1)
    del job.states[1]
    assert job.passes(fence_seconds(Policy.stop_grace_seconds) - 0.25).pods is None
    assert job.passes(0.25).pods == [0, 2]


def test_half_of_the_voters_wait_for_the_operators_word():
    job = Job(2, min_nodes=1).passes(1)
    del job.states[1]
    assert job.passes(100).pods is None
    assert not job.coordinator.report().may_be_outvoted
    lost = replace(job.roster, vacancies=(Vacancy((1,), incarnation=1),))
    job.coordinator.follow(replace(job.policy, roster=lost))
    assert job.passes(1).pods == [0]


def test_a_minority_starts_nothing_and_says_that_the_others_may_be_training():
    job = Job(3, min_nodes=1).passes(1)
    del job.states[1], job.states[2]
    assert job.passes(100).pods is None
    assert job.coordinator.order().is_cut_off
    assert job.coordinator.report().may_be_outvoted
    assert job.history.failures == ()


def test_the_loss_of_more_spares_than_nodes_disturbs_nothing():
    job = Job(2, spares=5).passes(1)
    for pod in range(2, 7):
        del job.states[pod]
    assert (job.passes(100).pods, job.history.attempt) == ([0, 1], 0)


def test_a_spare_that_cannot_be_prepared_is_replaced_and_fails_nothing():
    job = Job(2, spares=1, present=[0, 1]).passes(1)
    job.add(2, preparing="prepare failed", unfit=Verdict(Cause.EXIT_CODE, "prepare failed"))
    assert job.passes(1).coordinator.order().asked_to_leave == "2-0"
    job.crash(1)
    assert (job.passes(1).pods, job.history.attempt) == ([0, 1], 1)


@pytest.mark.parametrize(
    ("cause", "max_restarts", "failures"),
    [(Cause.GPU_FAULT, 3, 1), (Cause.EXCEPTION, 3, 2), (Cause.EXCEPTION, 1, 1)],
)
def test_a_suspect_machine_is_swapped_out_while_there_is_a_restart(cause, max_restarts, failures):
    job = Job(2, spares=1, max_restarts=max_restarts).passes(1)
    for _ in range(failures):
        assert job.pods == [0, 1]
        job.crash(1, cause)
        job.passes(5)
    assert job.pods == [0, 2]


def test_a_new_job_waits_a_moment_for_its_full_size():
    job = Job(3, min_nodes=2, present=[0, 1])
    assert job.passes(GATHER_SECONDS - 1).pods is None
    assert job.passes(1).pods == [0, 1]


def test_growth_waits_for_standbys_and_spends_nothing():
    job = Job(3, min_nodes=2).passes(1)
    job.delete(1)
    job.add(1, incarnation=1, has_standbys=False)
    assert job.passes(WARM_UP_SECONDS - 1).pods == [0, 2]
    job.says(1, has_standbys=True)
    assert job.passes(0.25).pods == [0, 2, 1]
    assert (job.history.attempt, job.history.restarts, len(job.history.failures)) == (2, 0, 1)


def test_pods_that_arrive_together_cost_one_restart():
    job = Job(5, min_nodes=2, present=[0, 1]).passes(GATHER_SECONDS)
    for pod in (2, 3):
        job.add(pod)
        assert job.passes(BATCH_SECONDS / 2 - 1).pods == [0, 1]
    assert (job.passes(3).pods, job.history.attempt) == ([0, 1, 2, 3], 1)


def test_a_machine_that_keeps_coming_back_cannot_use_up_the_disruptions():
    job, waits = Job(3, min_nodes=2, max_disruptions=3).passes(1), []
    for incarnation in range(1, 5):
        job.delete(2)
        job.add(2, incarnation, preparing="starting")
        while not job.pods:
            job.passes(0.25)
        job.says(2, preparing=None)
        began = job.now
        while len(job.pods) < 3:
            job.passes(1)
        waits.append(job.now - began)
    assert waits == [1, BATCH_SECONDS, PROGRESS_SECONDS, 1]


def test_a_surplus_pod_is_released_at_once_unless_it_may_hold_snapshots():
    job = Job(4).passes(1)
    job.says(3, has_snapshots=True)
    job.scale(2)
    assert (job.passes(1).pods, job.coordinator.order().released) == ([0, 1], (2,))
    assert job.passes(RELEASE_SECONDS).coordinator.order().released == (2, 3)
    assert job.history.failures == ()


def test_a_job_that_is_scaled_up_trains_on_until_all_new_pods_are_there():
    job = Job(1).passes(1)
    job.scale(3)
    job.add(1)
    assert job.passes(2 * BATCH_SECONDS).pods == [0]
    job.add(2)
    assert job.passes(1).pods == [0, 1, 2]


def test_a_coordinator_whose_pod_is_deleted_counts_that_and_hands_over_to_a_node():
    job = Job(2, spares=1).passes(1)
    job.delete(0)
    order, succession = job.coordinator.order(), job.coordinator.succession
    assert (order.action, order.successor.pod) == (Action.STOP, 1)
    assert {voter.pod for voter in order.voters.everyone} == {1, 2}
    assert (succession.is_fenced, succession.history.disruptions) == (True, 1)


@pytest.mark.parametrize("seed", range(20))
def test_an_assignment_moves_only_the_pods_whose_node_is_gone(seed):
    dice = random.Random(seed)
    former, pods = (dice.sample(range(8), dice.randint(1, 8)) for _ in range(2))
    assignment = assign(pods, former, procs=2)
    assert sorted(assignment.pods) == sorted(pods)
    assert [assignment.node_of(pod) for pod in assignment.pods] == [*range(len(pods))]
    assert {assignment.node_of(pod) for pod in range(8) if pod not in pods} <= {None}
    for node, pod in enumerate(former[: len(pods)]):
        assert pod not in pods or assignment.node_of(pod) == node


def test_growth_also_waits_for_the_standbys_of_the_nodes_that_stay():
    job = Job(3, min_nodes=2).passes(1)
    job.delete(2)
    job.says(0, has_standbys=False)
    job.add(2, incarnation=1)
    assert job.passes(WARM_UP_SECONDS / 2).pods == [0, 1]
    job.says(0, has_standbys=True)
    assert job.passes(0.25).pods == [0, 1, 2]


def test_scaling_down_uses_a_surplus_pod_if_a_lower_index_has_none():
    job = Job(4, min_nodes=2, present=[0, 2, 3]).passes(GATHER_SECONDS)
    job.scale(2)
    assert len(job.passes(5).pods) == 2
    assert len(job.coordinator.order().released) == 1


def test_a_new_pod_that_cannot_be_prepared_does_not_fail_the_job_that_was_scaled_up():
    job = Job(2).passes(1)
    job.scale(3)
    job.add(2, preparing="prepare failed", unfit=Verdict(Cause.EXIT_CODE, "prepare failed"))
    assert job.passes(1).coordinator.order().asked_to_leave == "2-0"
    job.crash(1)
    assert job.passes(5).coordinator.outcome is None


@pytest.mark.parametrize(
    ("spares", "frozen", "is_counted"), [(1, 20, True), (1, 5, False), (0, 20, False)]
)
def test_a_freeze_counts_as_silence_if_another_pod_can_have_taken_over(
    monkeypatch, spares, frozen, is_counted
):
    """So such a coordinator stops its ranks as it thaws, and not a lease later."""
    job, clock = Job(1, spares=spares).passes(1), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(server, "time", clock)
    thawed = server.Server(job.coordinator, "token", 0, lambda: job.policy)
    clock.monotonic = lambda: frozen
    assert thawed.welcome.has_quorum != is_counted


def test_the_operator_cannot_give_up_on_a_majority_at_once_or_one_pod_after_another():
    job = Job(3, spares=2).passes(1)
    del job.states[2]
    job.passes(LEASE_SECONDS - 0.5)
    del job.states[3], job.states[4]
    assert job.passes(0.5).coordinator.report().silences == (Silence((2,), 0),)
    given_up = Vacancy((2,), 1, Predecessor(Verdict(Cause.NODE_LOST), gone=False))
    job.coordinator.follow(replace(job.policy, roster=replace(job.roster, vacancies=(given_up,))))
    report = job.passes(LEASE_SECONDS - 0.5).coordinator.report()
    assert ({3, 4} <= {*report.silences[-1].nodes}, report.may_be_outvoted) == (True, True)
