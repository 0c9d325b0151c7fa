"""Which pods run the next attempt, and when a running job changes its size."""

from collections.abc import Sequence

from rankwise.coordinator.attempt import Attempt
from rankwise.coordinator.membership import Membership
from rankwise.protocol.history import PROGRESS_SECONDS, History, Policy
from rankwise.protocol.identity import Assignment
from rankwise.protocol.roster import Roster
from rankwise.protocol.timing import BATCH_SECONDS, HEARTBEAT_SECONDS

# How long to wait for a node's pod that is not known to be lost, before going on without it.
REJOIN_SECONDS = 3.0
# How long a job that has never started waits for its full size, once it has `minNodes`.
GATHER_SECONDS = BATCH_SECONDS / 3
# An idle pod that has missed a few heartbeats is not chosen, since its machine may be dead.
RECENT_SECONDS = 3 * HEARTBEAT_SECONDS
# A job waits at most this long for the standbys of an old or a new pod, before it grows.
WARM_UP_SECONDS = 4 * BATCH_SECONDS


class Sizing:
    """Chooses each attempt's pods, so that as many as possible keep their node."""

    def __init__(self, members: Membership, procs: int, own_pod: int) -> None:
        self.assignment: Assignment | None = None  # the latest attempt's
        self.slow_machine: str | None = None  # the latest that a node was swapped away from
        self._members, self._procs, self._own_pod = members, procs, own_pod
        self._attempt = -1  # the number of that attempt
        self._nodes: dict[int, int] = {}  # its nodes, by pod
        self._enough_since: float | None = None  # pods for the next attempt
        self._larger_since: float | None = None  # pods for a larger one than is running

    def note(self, attempt: int, assignment: Assignment | None) -> None:
        """Takes an attempt's assignment, which may be an earlier coordinator's."""
        if assignment and attempt > self._attempt:
            self._attempt, self.assignment = attempt, assignment
            self._nodes = {pod: node for node, pod in enumerate(assignment.pods)}
            self._enough_since = self._larger_since = None

    def node_of(self, pod: int) -> int | None:
        """The node that this pod has run in the latest attempt."""
        return self._nodes.get(pod)

    def nodes(self, roster: Roster) -> list[int]:
        """The pods of the latest attempt by node, or those that the first would have."""
        return self.assignment.pods if self.assignment else list(range(roster.nodes))

    def next_assignment(
        self, roster: Roster, history: History, missing: int | None, now: float
    ) -> Assignment | None:
        """None while the job should wait. `missing` is a pod that is not worth waiting for."""
        members = self._members
        if len(members.ready) < roster.min_nodes:
            self._enough_since = None
            return None
        if self._enough_since is None:
            self._enough_since = now
        ready = self._idle(now) if roster.is_elastic else list(members.ready)
        former, is_first = self.nodes(roster), self.assignment is None
        awaited, seconds = set(former) - {*ready, missing}, REJOIN_SECONDS
        if is_first and len(ready) < roster.nodes:
            seconds = GATHER_SECONDS
        elif is_first:  # a spare has got ahead of a node's own pod, which may be about to follow
            awaited = {pod for pod in awaited if not members.vacancy(pod)}
        is_early = now - self._enough_since < seconds
        if len(ready) < roster.min_nodes or (
            is_early and any(pod < roster.pods and not members.is_lost(pod, now) for pod in awaited)
        ):
            return None
        nodes = {pod: node for node, pod in enumerate(former)}
        blamed = history.last_failure and history.last_failure.node_name

        def preference(pod: int) -> tuple[int, ...]:
            member, is_own = members[pod], pod == self._own_pod
            if pod in nodes or is_own:
                return pod >= roster.pods, 0, not is_own, nodes.get(pod, 0)
            is_blamed = member.join.machine in (blamed, self.slow_machine)
            return pod >= roster.pods, 1, is_blamed, not member.state.has_standbys, pod

        return assign(sorted(ready, key=preference)[: roster.nodes], former, self._procs)

    def new_size(
        self, roster: Roster, attempt: Attempt, history: History, policy: Policy, now: float
    ) -> int | None:
        """The number of nodes for which a healthy attempt should now be restarted, if any."""
        size, staying = len(attempt.pods), sum(pod < roster.pods for pod in attempt.pods)
        if size == staying == roster.nodes:
            return None
        warm = [pod for pod in self.spares(roster, attempt, now) if self._is_warm(pod, now)]
        possible = min(staying + len(warm), roster.nodes)
        if size > roster.nodes:  # if need be on surplus pods, whose release then makes room
            return roster.nodes
        if staying < size:
            return possible if possible >= size else None
        if possible == size:
            self._larger_since = None
            return None
        if self._larger_since is None:
            self._larger_since = now
        is_batch_whole = possible == roster.nodes or now - self._larger_since >= BATCH_SECONDS
        are_nodes_warm = all(self._members[pod].state.has_standbys for pod in attempt.pods)
        seconds = max(
            _seconds_before_growth(history, policy), 0 if are_nodes_warm else WARM_UP_SECONDS
        )
        has_trained = now - attempt.started >= seconds
        return possible if is_batch_whole and has_trained and possible >= roster.min_nodes else None

    def spares(self, roster: Roster, attempt: Attempt | None, now: float) -> list[int]:
        """The pods that could take a node's place right now."""
        nodes = attempt.nodes if attempt else set(self.nodes(roster))
        return [pod for pod in self._idle(now) if pod < roster.pods and pod not in nodes]

    def _idle(self, now: float) -> list[int]:
        members = self._members
        return [pod for pod in members.ready if now - members[pod].last_contact < RECENT_SECONDS]

    def _is_warm(self, pod: int, now: float) -> bool:
        members = self._members
        return members[pod].state.has_standbys or now - members.ready[pod] >= WARM_UP_SECONDS


def assign(pods: Sequence[int], former: Sequence[int], procs: int) -> Assignment:
    """Gives each of `pods` a node: the one that it had in `former`, or else its own index."""
    chosen, size = set(pods), len(pods)
    by_node = {node: pod for node, pod in enumerate(former[:size]) if pod in chosen}
    new = sorted(chosen - set(by_node.values()))
    at_home = {pod for pod in new if pod < size and pod not in by_node}
    free = [node for node in range(size) if node not in by_node and node not in at_home]
    by_node.update(zip(free, (pod for pod in new if pod not in at_home), strict=True))
    moved = {str(pod): node for node, pod in sorted(by_node.items()) if pod != node}
    return Assignment(size, procs, moved)


def _seconds_before_growth(history: History, policy: Policy) -> float:
    """How long an attempt trains before it is stopped to grow. It doubles with each disruption.

    An attempt of PROGRESS_SECONDS resets that count, so a machine that keeps coming and going can
    neither keep a job from training nor use up its `maxDisruptions`.
    """
    if history.disruptions and history.disruptions >= policy.max_disruptions:
        return PROGRESS_SECONDS
    if history.disruptions < 2:
        return 0
    return float(min(BATCH_SECONDS * 2 ** min(history.disruptions - 2, 16), PROGRESS_SECONDS))
