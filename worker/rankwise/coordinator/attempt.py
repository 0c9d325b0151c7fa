"""What the coordinator knows about the one attempt whose ranks may be alive."""

from dataclasses import dataclass, field, replace

from rankwise.coordinator.fencing import Fence
from rankwise.coordinator.hang_detector import HangDetector
from rankwise.coordinator.slow_ranks import SlowRanks
from rankwise.coordinator.snapshots.planner import STEP_SHARE_OF_GRACE, PlannedStop
from rankwise.coordinator.triage import FailureTriage
from rankwise.coordinator.waiting import WaitDescription
from rankwise.protocol.identity import Assignment
from rankwise.protocol.messages import Join, NodeState, Store
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.verdict import Verdict


@dataclass(frozen=True)
class AttemptPlan:
    """What is fixed when an attempt starts. Every order to run it repeats this."""

    number: int
    assignment: Assignment
    store: Store | None
    p2p_limitation: str | None  # of some node's hardware, which all nodes must allow for
    resumes: bool  # the command gets `resumeArgs`
    machines: dict[int, str | None]  # by node


@dataclass
class Participants:
    """The agents that an attempt was started with, and what their nodes have reported."""

    instances: dict[int, str | None]  # by node; None if that agent had gone before we met it
    answered: set[int] = field(default_factory=set)  # have acknowledged the order to run
    cold: set[int] = field(default_factory=set)  # started without standbys
    done: set[int] = field(default_factory=set)  # all of their ranks exited 0
    blocked: set[int] = field(default_factory=set)  # all of their remaining ranks wait in NCCL
    terminating: set[int] = field(default_factory=set)  # their pod was told to stop
    exit_codes: set[int] = field(default_factory=set)  # of the ranks that failed by themselves

    @property
    def have_all_answered(self) -> bool:
        return len(self.answered) == len(self.instances)

    @property
    def are_all_done(self) -> bool:
        return len(self.done) == len(self.instances)

    def update(self, node: int, state: NodeState) -> None:
        self.answered.add(node)
        self.exit_codes.update(state.exit_codes)
        if state.is_warm:
            self.cold.discard(node)
        else:
            self.cold.add(node)
        if state.done:
            self.done.add(node)
        elif state.leaving_in is not None:
            self.terminating.add(node)
        if state.is_blocked:
            self.blocked.add(node)
        else:
            self.blocked.discard(node)


class Attempt:
    """One run of all ranks, from the order to start them until none can be left.

    It passes each piece of news on to its parts: `participants` (who takes part), `hangs` (where
    the ranks are), `triage` (what has failed) and `fence` (who may still have ranks). Which phase
    the attempt is in is the coordinator's business. The parts know only nodes, and not pods.
    """

    def __init__(self, plan: AttemptPlan, instances: dict[int, str | None], now: float) -> None:
        self.plan, self.started = plan, now
        self.pods = plan.assignment.pods  # by node
        self.nodes = {pod: node for node, pod in enumerate(self.pods)}  # by pod
        self.participants = Participants(instances)
        self.hangs = HangDetector(plan.assignment.world_size, now)
        self.wait = WaitDescription(plan.assignment.world_size, now)
        self.triage = FailureTriage(len(instances), now)
        self.fence = Fence(instances)
        self.slow = SlowRanks(plan.machines, plan.assignment.procs_per_node)
        self.is_inherited = False  # an earlier coordinator started it
        self.next_size: int | None = None  # if it is being stopped to change the job's size
        self.slow_node: int | None = None  # if it is being stopped to swap that node's machine
        self.stall: Verdict | None = None  # which is reported, but fails nothing by itself
        # Where the recovery time starts: the first failure, or the last contact with a lost node.
        self.interrupted_at: float | None = None

    @property
    def is_stop_planned(self) -> bool:
        """Whether all ranks are still well, as when a pod was told to stop."""
        return self.triage.failed_nodes <= self.participants.terminating and not self.is_inherited

    @property
    def is_grace_useless(self) -> bool:
        """Whether every rank that is left waits in NCCL, so that none can release the others.

        In a planned stop no rank has died, and such ranks are only waiting for a long step.
        """
        live, participants = self.fence.live, self.participants
        is_planned = not self.triage.has_failures or not live.isdisjoint(participants.terminating)
        return live <= participants.blocked and not is_planned

    def planned_stop(self, is_suspending: bool, now: float) -> PlannedStop | None:
        """The plan for a last snapshot, if all ranks are still well."""
        if not self.is_stop_planned:
            return None
        participants = self.participants
        leaving = participants.instances.keys() if is_suspending else participants.terminating
        if self.slow_node is not None:
            leaving = {*leaving, self.slow_node}
        return PlannedStop(now + STEP_SHARE_OF_GRACE * self.fence.grace, leaving)

    def look_for_hang(
        self, progress: ProgressSample, known_until: float, timeout: int | None, now: float
    ) -> None:
        """A node that is out of touch may have moved on, so time after `known_until` is ignored."""
        hangs = self.hangs
        hangs.note_progress(progress, now)
        self.wait.update(progress, hangs.states, now)
        stall = hangs.stall(known_until)
        self.stall = stall and self.locate(stall)
        if hang := hangs.deadlock(known_until) or (timeout and hangs.stall(known_until, timeout)):
            self.add_failure(None, hang, now)

    def locate(self, verdict: Verdict) -> Verdict:
        """Names the node, its pod and its machine. Until here, `node_index` is a pod's index."""
        if verdict.rank is not None and verdict.is_hang_or_deadlock:
            node = self.hangs.node_of(verdict.rank)
            node = verdict.rank // self.plan.assignment.procs_per_node if node is None else node
            machine = self.plan.machines.get(node)
            verdict = replace(verdict, node_index=self.pods[node], node_name=machine)
        if (index := verdict.node_index) is None or self.nodes.get(index) == index:
            return verdict
        return replace(verdict, node_index=self.nodes.get(index), pod_index=index)

    def node_of(self, join: Join) -> int | None:
        """The node that this agent runs. A pod that has replaced a participant runs none."""
        node = self.nodes.get(join.node)
        is_same = node is not None and self.participants.instances[node] == join.instance
        return node if is_same else None

    def update(self, node: int, state: NodeState, now: float) -> None:
        """Takes a participant's own account of this attempt."""
        self.participants.update(node, state)
        self.triage.update(node, state, now)
        if state.failure:
            self.note_interruption(now)
        self.fence.mark_reachable(node)
        if state.leaving_in is not None and not state.done:
            self.fence.extend_grace(state.leaving_in)
        if not state.busy:
            self.fence.mark_gone(node)

    def add_failure(self, node: int | None, verdict: Verdict, now: float) -> None:
        """For a failure that the coordinator has found by itself."""
        self.triage.add_failure(node, verdict, now)
        self.note_interruption(now)

    def lose_node(self, node: int, verdict: Verdict, last_contact: float | None) -> None:
        """For a node whose pod was replaced. Without `last_contact`, its ranks are known gone."""
        if node not in self.fence.live:
            return
        if node not in self.participants.done:
            self.triage.add_lost_node(node, verdict)
        if last_contact is None:
            self.fence.mark_gone(node)
        else:
            self.fence.wait_out(node, last_contact)

    def lose_contact(self, node: int, verdict: Verdict, last_contact: float) -> None:
        """For a node that has been silent for a whole lease.

        The verdict stays open until that agent or its replacement speaks. Only they know what
        happened, and unless the job is elastic, nothing can restart without one of them anyway.
        """
        if node in self.participants.done:
            self.fence.wait_out(node, last_contact)
        else:
            self.triage.add_lost_node(node, verdict)
            self.fence.wait_for_contact(node, last_contact)
            self.note_interruption(last_contact)

    def note_interruption(self, moment: float) -> None:
        if self.interrupted_at is None or moment < self.interrupted_at:
            self.interrupted_at = moment
