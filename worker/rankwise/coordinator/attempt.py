"""What the coordinator knows about the one attempt whose ranks may be alive."""

import math
from dataclasses import dataclass, field

from rankwise.protocol.messages import LEASE_SECONDS, NodeState, Store
from rankwise.protocol.verdict import Verdict

# For SIGKILL to take effect, and for the tick on which an agent notices its lease has run out.
FENCE_MARGIN_SECONDS = 3.0
# "Connection reset by peer" can arrive before the exit of the peer that caused it. Stopping that
# peer at once would destroy the evidence.
ECHO_PATIENCE_SECONDS = 1.0


@dataclass
class Attempt:
    number: int
    started: float
    members: dict[int, str]  # each node's agent, by its instance
    store: Store | None = None
    flaw: str | None = None
    stop_at: float = math.inf
    stopping: bool = False
    grace: float = 0.0
    done: set[int] = field(default_factory=set)
    evidence: dict[int, Verdict] = field(default_factory=dict)
    live: set[int] = field(init=False)  # nodes that may still have ranks
    unreachable: dict[int, float] = field(default_factory=dict)  # when each was last in touch

    def __post_init__(self) -> None:
        self.live = set(self.members)

    def hear(self, node: int, state: NodeState, now: float) -> None:
        """Takes a member's own word about this attempt."""
        self.unreachable.pop(node, None)
        if state.failure:
            known = self.evidence.get(node)
            if known is None or not known.took_the_node or not state.failure.is_echo:
                self.evidence[node] = state.failure
            patience = ECHO_PATIENCE_SECONDS if state.failure.is_echo else 0
            self.stop_at = min(self.stop_at, now + patience)
        if state.done:
            self.done.add(node)
        elif state.leaving_in is not None:
            self.grace = max(self.grace, state.leaving_in)
        if not state.busy:
            self.live.discard(node)

    def lose(self, node: int, verdict: Verdict, last_contact: float | None) -> None:
        """Gives up on a member. `last_contact` is None if its ranks are known to be gone."""
        if node not in self.live:
            return
        if node not in self.done:
            self.evidence[node] = verdict
            self.stop_at = -math.inf
        if last_contact is None:
            self.live.discard(node)
        else:
            self.unreachable[node] = min(last_contact, self.unreachable.get(node, math.inf))

    def miss(self, node: int, verdict: Verdict, last_contact: float) -> None:
        """Gives up on a silent member, but keeps the verdict open for it or its successor.

        Only they know why, and nothing can restart without one of them anyway.
        """
        self.lose(node, verdict, last_contact if node in self.done else math.inf)

    def expire_leases(self, now: float) -> None:
        fence = LEASE_SECONDS + self.grace + FENCE_MARGIN_SECONDS
        self.live.difference_update(
            node for node, last_contact in self.unreachable.items() if now >= last_contact + fence
        )
