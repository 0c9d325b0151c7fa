"""Which agent speaks for each node, and which of them have gone silent."""

import ipaddress
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rankwise.protocol.messages import LEASE_SECONDS, Join, NodeState, Silence, Store
from rankwise.protocol.verdict import Cause, Verdict

# An earlier coordinator's agents find this one only once their machines have the new Service.
ARRIVAL_SECONDS = 2 * LEASE_SECONDS


@dataclass
class Seat:
    join: Join
    state: NodeState
    heard: float

    def lost(self, message: str) -> Verdict:
        join = self.join
        return Verdict(Cause.NODE_LOST, message, node_index=join.node, node_name=join.machine)


def silences(seats: Mapping[int, Seat], nodes: int, now: float) -> tuple[Silence, ...]:
    silent: dict[int | None, list[int]] = defaultdict(list)
    for node in range(nodes):
        if (seat := seats.get(node)) and now - seat.heard >= LEASE_SECONDS:
            silent[seat.join.incarnation].append(node)
        elif not seat and now >= ARRIVAL_SECONDS:
            silent[None].append(node)
    return tuple(Silence(tuple(found), incarnation) for incarnation, found in silent.items())


def store(seats: Mapping[int, Seat]) -> Store | None:
    """On plain machines, only the others know at which of its addresses node 0 is found."""
    offer = seats[0].state.store
    if not offer or offer.host:
        return offer
    dialled = (seat.join.dialled for seat in seats.values())
    outside = (host for host in dialled if host and not ipaddress.ip_address(host).is_loopback)
    return replace(offer, host=next(outside, None))


def flaw(seats: Mapping[int, Seat]) -> str | None:
    flaws = ((node, seat.state.hardware.flaw) for node, seat in seats.items())
    return next((f"node {node}'s {it}" for node, it in flaws if it), None)
