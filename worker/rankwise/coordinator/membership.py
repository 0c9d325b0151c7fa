"""Which agent speaks for each node, which of them are ready, and which have gone silent."""

import ipaddress
from collections import defaultdict
from dataclasses import dataclass, replace

from rankwise.protocol.messages import Join, NodeState, Silence, Store
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.text import count, name_nodes

# An earlier coordinator's agents find this one only once their machines have the new Service.
ARRIVAL_SECONDS = 2 * LEASE_SECONDS


@dataclass
class Member:
    join: Join
    state: NodeState
    heard: float

    def lost(self, message: str) -> Verdict:
        join = self.join
        return Verdict(Cause.NODE_LOST, message, node_index=join.node, node_name=join.machine)


class Membership(dict[int, Member]):
    def __init__(self, nodes: int, procs: int) -> None:
        self.ousted: str | None = None  # the instance that is to leave its machine
        self._nodes, self._procs = nodes, procs
        self._ready: set[int] = set()
        self._retired: set[str] = set()

    @property
    def are_taken(self) -> bool:
        return len(self) == self._nodes

    @property
    def are_ready(self) -> bool:
        return len(self._ready) == self._nodes

    def refusal(self, join: Join) -> str | None:
        shape, member = (self._nodes, self._procs), self.get(join.node)
        if not 0 <= join.node < self._nodes:
            return f"the job has {count(self._nodes, 'node')}, so there is no node {join.node}"
        if join.shape and join.shape != shape:
            ours, theirs = (" x ".join(map(str, it)) for it in (shape, join.shape))
            return f"node 0 was started for {ours} ranks, but this node for {theirs}"
        is_rival = member and member.join.instance != join.instance
        is_older = member and join.incarnation < member.join.incarnation
        if is_rival and (is_older or join.instance in self._retired):
            return f"a newer agent has taken over node {join.node}"
        return None

    def take(self, join: Join, now: float) -> Member | None:
        """Returns the member as it was, if another agent had it."""
        former, self[join.node] = self.get(join.node), Member(join, join.state, now)
        if not former or former.join.instance == join.instance:
            return None
        self._retired.add(former.join.instance)
        return former

    def hear(self, node: int, state: NodeState, now: float) -> None:
        member = self[node]
        member.state, member.heard = state, now
        is_leaving = state.leaving_in is not None or member.join.instance == self.ousted
        if state.busy or state.preparing or is_leaving:
            self._ready.discard(node)
        else:
            self._ready.add(node)

    def wait_for(self, node: int) -> None:
        self._ready.discard(node)

    def oust(self, node: int) -> None:
        self.ousted = self[node].join.instance
        self.wait_for(node)

    def reason_to_wait(self) -> str:
        late = name_nodes(set(range(self._nodes)) - self._ready)
        doing = ((node, member.state.preparing) for node, member in sorted(self.items()))
        return f"waiting for {late}" + next((f"; node {n}: {it}" for n, it in doing if it), "")

    def silences(self, now: float) -> tuple[Silence, ...]:
        silent: dict[tuple[int | None, bool], list[int]] = defaultdict(list)
        for node in range(self._nodes):
            if (member := self.get(node)) and now - member.heard >= LEASE_SECONDS:
                silent[member.join.incarnation, now - member.heard >= 2 * LEASE_SECONDS].append(
                    node
                )
            elif not member and now >= ARRIVAL_SECONDS:
                silent[None, True].append(node)
        return tuple(Silence(tuple(nodes), *kind) for kind, nodes in silent.items())

    def store(self) -> Store | None:
        """On plain machines, only the others know at which of its addresses node 0 is found."""
        offer = self[0].state.store
        if not offer or offer.host:
            return offer
        dialled = (member.join.dialled for member in self.values())
        outside = (host for host in dialled if host and not ipaddress.ip_address(host).is_loopback)
        return replace(offer, host=next(outside, None))

    def flaw(self) -> str | None:
        flaws = ((node, member.state.hardware.flaw) for node, member in self.items())
        return next((f"node {node}'s {it}" for node, it in flaws if it), None)
