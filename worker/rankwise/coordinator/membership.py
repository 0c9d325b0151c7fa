"""Which agent speaks for each node, which of them are ready, and which have gone silent."""

import ipaddress
from collections import defaultdict
from dataclasses import dataclass, replace

from rankwise.protocol.messages import RUNNING_PREPARE, Join, NodeState, Silence, Store
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.text import count, name_nodes

# A node that has never joined counts as silent only after this long. The agents of an earlier
# coordinator can find this one only once their machines have learnt of the new Service endpoint.
FIRST_JOIN_SECONDS = 2 * LEASE_SECONDS


@dataclass
class Member:
    """The agent that speaks for one node, with the latest state that it has sent."""

    join: Join
    state: NodeState
    last_contact: float

    def lost(self, message: str) -> Verdict:
        """A verdict that this node is lost."""
        join = self.join
        return Verdict(Cause.NODE_LOST, message, node_index=join.node, node_name=join.machine)


class Membership(dict[int, Member]):
    """The latest agent to have joined for each node. It stays a member while it is disconnected.

    An agent that another has replaced can never join again.
    """

    def __init__(self, nodes: int, procs: int) -> None:
        self.asked_to_leave: str | None = None  # the instance that is to leave its machine
        self._nodes, self._procs = nodes, procs
        self._ready: set[int] = set()
        self._replaced: set[str] = set()  # instances

    @property
    def is_complete(self) -> bool:
        """Whether every node has joined at some time."""
        return len(self) == self._nodes

    @property
    def are_ready(self) -> bool:
        """Whether every node is connected, prepared, without ranks, and not about to leave."""
        return len(self._ready) == self._nodes

    @property
    def is_running_prepare(self) -> bool:
        return any(member.state.preparing == RUNNING_PREPARE for member in self.values())

    def refusal(self, join: Join) -> str | None:
        """Why this agent may not join, if it may not."""
        shape, member = (self._nodes, self._procs), self.get(join.node)
        if not 0 <= join.node < self._nodes:
            return f"the job has {count(self._nodes, 'node')}, so there is no node {join.node}"
        if join.shape and join.shape != shape:
            ours, theirs = (" x ".join(map(str, sizes)) for sizes in (shape, join.shape))
            return f"node 0 was started for {ours} ranks, but this node for {theirs}"
        is_another = member and member.join.instance != join.instance
        is_older = member and join.incarnation < member.join.incarnation
        if is_another and (is_older or join.instance in self._replaced):
            return f"a newer agent has taken over node {join.node}"
        return None

    def admit(self, join: Join, now: float) -> Member | None:
        """Returns the member that this agent replaces, if it is not simply reconnecting."""
        former, self[join.node] = self.get(join.node), Member(join, join.state, now)
        if not former or former.join.instance == join.instance:
            return None
        self._replaced.add(former.join.instance)
        return former

    def set_state(self, node: int, state: NodeState, now: float) -> None:
        member = self[node]
        member.state, member.last_contact = state, now
        is_leaving = state.leaving_in is not None or member.join.instance == self.asked_to_leave
        if state.busy or state.preparing or is_leaving:
            self._ready.discard(node)
        else:
            self._ready.add(node)

    def mark_unready(self, node: int) -> None:
        """Until the node's next state says otherwise."""
        self._ready.discard(node)

    def ask_to_leave(self, node: int) -> None:
        self.asked_to_leave = self[node].join.instance
        self.mark_unready(node)

    def reason_to_wait(self) -> str:
        """Names the nodes that are not ready, and says what the first that is preparing does."""
        waiting = f"waiting for {name_nodes(set(range(self._nodes)) - self._ready)}"
        for node, member in sorted(self.items()):
            if member.state.preparing:
                return f"{waiting}; node {node}: {member.state.preparing}"
        return waiting

    def silences(self, now: float) -> tuple[Silence, ...]:
        """The nodes that have been silent for a lease, grouped so that the report stays small."""
        silent: dict[tuple[int | None, bool], list[int]] = defaultdict(list)
        for node in range(self._nodes):
            if member := self.get(node):
                if (seconds := now - member.last_contact) >= LEASE_SECONDS:
                    silent[member.join.incarnation, seconds >= 2 * LEASE_SECONDS].append(node)
            elif now >= FIRST_JOIN_SECONDS:
                silent[None, True].append(node)
        return tuple(Silence(tuple(nodes), *kind) for kind, nodes in silent.items())

    def first_missing(self, now: float) -> Member | None:
        """A member that has been silent for a lease without having said that it was leaving."""
        silent = (member for member in self.values() if now - member.last_contact >= LEASE_SECONDS)
        return next((member for member in silent if member.state.leaving_in is None), None)

    def store(self) -> Store | None:
        """Where node 0 offers to host PyTorch's store in the next attempt.

        On plain machines, node 0 does not know which of its addresses the others can reach. So
        this takes the address at which one of them has reached the coordinator.
        """
        offer = self[0].state.store
        if not offer or offer.host:
            return offer
        dialled = (member.join.dialled for member in self.values())
        outside = (host for host in dialled if host and not ipaddress.ip_address(host).is_loopback)
        return replace(offer, host=next(outside, None))

    def p2p_limitation(self) -> str | None:
        """Why NCCL must do without peer-to-peer and InfiniBand on all nodes, if it must."""
        limitations = (
            (node, member.state.hardware.p2p_limitation) for node, member in self.items()
        )
        return next((f"node {node}'s {reason}" for node, reason in limitations if reason), None)
