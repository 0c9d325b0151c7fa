"""Which nodes may still be running an attempt's ranks."""

from collections.abc import Iterable

from rankwise.protocol.timing import fence_seconds


class Fence:
    """Keeps two attempts from running at once: the next one starts only when `live` is empty.

    A node leaves `live` in one of three ways. It says that its ranks are gone, the operator has
    seen its pod end, or so much time has passed that its agent must have stopped them by itself.
    """

    def __init__(self, nodes: Iterable[int]) -> None:
        self.live = set(nodes)
        self.grace = 0.0  # the longest time that any node gives its ranks to stop
        self._last_contact: dict[int, float] = {}  # of the nodes whose time is running
        self._awaited: dict[int, float] = {}  # of those that stay live however much time passes

    @property
    def unreachable(self) -> set[int]:
        return self._awaited.keys() | self._last_contact.keys()

    def extend_grace(self, seconds: float) -> None:
        self.grace = max(self.grace, seconds)

    def mark_reachable(self, node: int) -> None:
        self._awaited.pop(node, None)
        self._last_contact.pop(node, None)

    def mark_gone(self, node: int) -> None:
        self.live.discard(node)

    def wait_out(self, node: int, last_contact: float) -> None:
        """Counts the node as gone once its lease and its grace have passed since `last_contact`."""
        self._awaited.pop(node, None)
        self._last_contact[node] = min(last_contact, self._last_contact.get(node, last_contact))

    def wait_for_contact(self, node: int, last_contact: float) -> None:
        """Keeps the node live until its agent or its replacement is heard from."""
        self._awaited[node] = last_contact

    def expire(self, now: float, stop_grace: float, needs_contact: bool = True) -> None:
        """An agent that loses its lease kills its ranks within the policy's `stop_grace`.

        Without `needs_contact`, the job can go on without its silent nodes, and awaits none.
        """
        limit = now - fence_seconds(stop_grace)
        timed = self._last_contact if needs_contact else self._awaited | self._last_contact
        self.live -= {node for node, contact in timed.items() if contact <= limit}
