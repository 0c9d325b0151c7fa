"""Which agent speaks for each pod index, which of them are ready, and which are gone."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rankwise.protocol.messages import RUNNING_PREPARE, Join, NodeState, Silence, Store
from rankwise.protocol.roster import Predecessor, Roster, Vacancy
from rankwise.protocol.timing import HEARTBEAT_SECONDS, LEASE_SECONDS
from rankwise.protocol.verdict import Cause, Verdict, timestamp
from rankwise.protocol.voters import Contact
from rankwise.text import count, enumerate_as

# A pod that has never joined counts as silent only after this long. The agents of an earlier
# coordinator may find this one only once their machines have learnt of the new Service endpoint.
FIRST_JOIN_SECONDS = 2 * LEASE_SECONDS
# An agent backs this coordinator for so long from when it is known to have heard it. The proof of
# that comes one heartbeat late, and the fence's margin allows for it.
VOTE_SECONDS = LEASE_SECONDS + HEARTBEAT_SECONDS
MAX_PODS = 8192  # more than any job has


@dataclass
class Member:
    """The agent that speaks for one pod index, with the latest state that it has sent."""

    join: Join
    state: NodeState
    last_contact: float  # when the coordinator last heard from it
    confirmed: float  # when it last heard from the coordinator, as far as that has proof
    is_connected: bool = True

    @property
    def has_left(self) -> bool:
        """Whether it has said that it is leaving and has no ranks. It then joins nobody again."""
        return self.state.leaving_in is not None and not self.state.busy

    def is_silent(self, now: float) -> bool:
        return now - self.last_contact >= LEASE_SECONDS

    def votes(self, now: float) -> bool:
        return now - self.confirmed < VOTE_SECONDS

    def may_witness_loss(self, now: float) -> bool:
        """Whether it may be telling the operator that the coordinator is lost."""
        is_exiting = self.has_left or (self.state.done and self.state.leaving_in is not None)
        return not is_exiting and (self.is_silent(now) or not self.votes(now))

    def lost(self, message: str) -> Verdict:
        """A verdict that this pod is lost."""
        join = self.join
        return Verdict(Cause.NODE_LOST, message, node_index=join.node, node_name=join.machine)


class Membership(dict[int, Member]):
    """The latest agent to have joined for each pod index. It stays a member while disconnected.

    An agent that another has replaced, or whose pod the operator has declared lost, can never join
    again.
    """

    def __init__(self, nodes: int, procs: int, has_fixed_size: bool) -> None:
        self.asked_to_leave: str | None = None  # the instance that is to leave its machine
        self.ready: dict[int, float] = {}  # since when each is connected, prepared and idle
        self.unfit: dict[int, Verdict] = {}  # why each will never be ready, if the job is to blame
        self.vacancies: dict[int, Vacancy] = {}
        self._shape, self._has_fixed_size = (nodes, procs), has_fixed_size
        self._replaced: set[str] = set()  # instances
        self._started: dict[int, int] = {}  # the latest incarnation that is known to have run

    @property
    def is_running_prepare(self) -> bool:
        return any(member.state.preparing == RUNNING_PREPARE for member in self.values())

    def refusal(self, join: Join) -> str | None:
        """Why this agent may not join, if it may not."""
        nodes, member = self._shape[0], self.get(join.node)
        if not 0 <= join.node < (nodes if self._has_fixed_size else MAX_PODS):
            return f"the job has {count(nodes, 'node')}, so there is no node {join.node}"
        if self._has_fixed_size and join.shape and join.shape != self._shape:
            ours, theirs = (" x ".join(map(str, sizes)) for sizes in (self._shape, join.shape))
            return f"node 0 was started for {ours} ranks, but this node for {theirs}"
        is_another = member and member.join.instance != join.instance
        is_older = member and join.incarnation < member.join.incarnation
        if is_another and (is_older or join.instance in self._replaced):
            return f"a newer agent has taken over node {join.node}"
        if self.has_ended(join.node, join.incarnation):
            return "the operator has given up on this pod"
        return None

    def admit(self, join: Join, now: float) -> Member | None:
        """Returns the member that this agent replaces, if it is not simply reconnecting."""
        former, self[join.node] = self.get(join.node), Member(join, join.state, now, now)
        self._started[join.node] = join.incarnation
        if not former or former.join.instance == join.instance:
            return None
        self._replaced.add(former.join.instance)
        self.ready.pop(join.node, None)
        self.unfit.pop(join.node, None)
        return former

    def note_started(self, contacts: Iterable[Contact]) -> None:
        """For pods that an earlier coordinator has met. No vacancy can say that they never ran."""
        for contact in contacts:
            known = self._started.get(contact.pod, -1)
            self._started[contact.pod] = max(known, contact.incarnation)

    def add_vacancy(self, pod: int, vacancy: Vacancy) -> bool:
        """Returns whether it is news."""
        known = self.vacancies.get(pod)
        if known and _finality(known) >= _finality(vacancy):
            return False
        self.vacancies[pod] = vacancy
        if (member := self.get(pod)) and member.join.incarnation < vacancy.incarnation:
            self.disconnect(pod)
        return True

    def vacancy(self, pod: int) -> Vacancy | None:
        """What says that no pod of this index is running, unless one has started since."""
        vacancy = self.vacancies.get(pod)
        return vacancy if vacancy and self._started.get(pod, -1) < vacancy.incarnation else None

    def has_ended(self, pod: int, incarnation: int) -> bool:
        """Whether this pod can never be part of the job again. Its processes may still be alive."""
        vacancy, member = self.vacancies.get(pod), self.get(pod)
        return bool(
            (vacancy and incarnation < vacancy.incarnation)
            or (member and incarnation < member.join.incarnation)
        )

    def predecessor(self, pod: int) -> Predecessor | None:
        """How the index's last pod ended, if the operator has said so and that still matters."""
        if vacancy := self.vacancy(pod):
            known = vacancy.predecessor  # which several pods can share
            return known and replace(known, verdict=_of_pod(known.verdict, pod))
        return member.join.predecessor if (member := self.get(pod)) else None

    def is_lost(self, pod: int, now: float) -> bool:
        """Whether it is no use to wait a moment for the agent that last ran a node in this pod."""
        if self.predecessor(pod) or not (member := self.get(pod)):
            return self.predecessor(pod) is not None
        return self.is_leaving(member) or bool(member.state.unfit) or member.is_silent(now)

    def is_leaving(self, member: Member) -> bool:
        return member.state.leaving_in is not None or member.join.instance == self.asked_to_leave

    def set_state(self, pod: int, state: NodeState, now: float) -> None:
        member = self[pod]
        member.state, member.last_contact = state, now
        if state.unfit and not state.unfit.is_disruption:
            self.unfit[pod] = state.unfit
        if state.busy or state.preparing or self.is_leaving(member) or self.vacancy(pod):
            self.ready.pop(pod, None)
        else:
            self.ready.setdefault(pod, now)

    def disconnect(self, pod: int) -> None:
        self[pod].is_connected = False
        self.ready.pop(pod, None)

    def ask_to_leave(self, pod: int) -> None:
        self.asked_to_leave = self[pod].join.instance
        self.ready.pop(pod, None)

    def reason_to_wait(self, roster: Roster) -> str:
        """Names the pods that are not ready, and says what the first that is preparing does."""
        noun = "pod" if roster.is_elastic else "node"
        names = enumerate_as(noun, set(range(roster.pods)) - self.ready.keys())
        share = f"{roster.min_nodes - len(self.ready)} of " if roster.is_elastic else ""
        for pod, member in sorted(self.items()):
            if member.state.preparing:
                return f"waiting for {share}{names}; {noun} {pod}: {member.state.preparing}"
        return f"waiting for {share}{names}"

    def silences(self, indices: range, now: float) -> tuple[Silence, ...]:
        """The pods that have been silent for a lease, grouped so that the report stays small."""
        silent: dict[tuple[int | None, bool], list[int]] = defaultdict(list)
        for pod in indices:
            if member := self.get(pod):
                if (seconds := now - member.last_contact) >= LEASE_SECONDS:
                    silent[member.join.incarnation, seconds >= 2 * LEASE_SECONDS].append(pod)
            elif now >= FIRST_JOIN_SECONDS:
                silent[None, True].append(pod)
        return tuple(Silence(tuple(pods), *kind) for kind, pods in silent.items())

    def store(self, pod: int) -> Store | None:
        """Where this pod offers to host PyTorch's store, as node 0 of the next attempt.

        On plain machines, node 0 does not know which of its addresses the others can reach. So
        this takes the address at which one of them has reached the coordinator.
        """
        offer = member.state.store if (member := self.get(pod)) else None
        if not offer or offer.host:
            return offer
        dialled = (member.join.dialled for member in self.values())
        outside = (host for host in dialled if host and not ipaddress.ip_address(host).is_loopback)
        return replace(offer, host=next(outside, None))

    def p2p_limitation(self, pods: Iterable[int]) -> str | None:
        """Why NCCL must do without peer-to-peer and InfiniBand, on nodes in these pods."""
        for node, pod in enumerate(pods):
            if (member := self.get(pod)) and (reason := member.state.hardware.p2p_limitation):
                return f"node {node}'s {reason}"
        return None


def _finality(vacancy: Vacancy) -> tuple[int, ...]:
    """Sorts what has been said about one index, from the oldest to the best informed."""
    known = vacancy.predecessor
    details = (known.gone, known.verdict.node_index is not None) if known else ()
    return vacancy.incarnation, *details


def _of_pod(verdict: Verdict, pod: int) -> Verdict:
    return replace(verdict, node_index=pod, time=verdict.time or timestamp())
