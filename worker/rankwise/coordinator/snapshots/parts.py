"""Works out from which pods' memory each node gets its share of a snapshot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rankwise.protocol.snapshots import Gathering, Holder, Snapshot, SnapshotReport

# An order that names more holders might not fit in a message.
MAX_HOLDERS = 700


@dataclass(frozen=True)
class Parts:
    """The parts of one snapshot that are left, and how the nodes of an attempt get them."""

    snapshot: Snapshot
    own: Mapping[int, int]  # for each node of the attempt, the part that is in its own files
    holders: Sequence[Holder]  # nodes before spares, since a spare may have died unnoticed
    left: Sequence[int]  # the nodes whose parts some pod holds
    nodes: int  # in the attempt

    @property
    def lost(self) -> list[int]:
        return sorted(set(range(self.snapshot.nodes)).difference(self.left))

    @property
    def is_in_place(self) -> bool:
        """Whether each node can have its own part in its files, and overwrite no other for that."""
        is_same_size = self.nodes == self.snapshot.nodes
        return is_same_size and all(node == part for node, part in self.own.items())

    @property
    def is_local(self) -> bool:
        return self.is_in_place and len(self.own) == self.nodes

    @property
    def is_usable(self) -> bool:
        """With another size, one part is enough if it has the whole model.

        What differs between ranks cannot follow such a change exactly anyway.
        """
        if not self.is_in_place and len(self.holders) > MAX_HOLDERS:
            return False
        is_resized = self.nodes != self.snapshot.nodes
        return not self.lost or (is_resized and self.snapshot.is_replicated and bool(self.left))

    def gatherings(self) -> dict[int, Gathering]:
        """What each node must get from elsewhere. One that needs nothing is left out."""
        if self.is_in_place:
            return {
                node: Gathering(node, tuple(one for one in self.holders if node in one.parts), True)
                for node in range(self.nodes)
                if node not in self.own
            }
        holders, left = tuple(self.holders), self.left
        return {
            node: Gathering(node if node in left else left[node % len(left)], holders)
            for node in range(self.nodes)
        }


def find_parts(
    snapshot: Snapshot, nodes: Mapping[int, SnapshotReport], spares: Iterable[SnapshotReport]
) -> Parts:
    own = {
        node: part.node
        for node, report in nodes.items()
        for part in report.held
        if part.snapshot == snapshot
    }
    holders = []
    for report in (*nodes.values(), *spares):
        # A copy is of use only beside a part of the pod's own, which has the replicated tensors.
        if report.address and any(part.snapshot == snapshot for part in report.held):
            parts = (one.node for one in (*report.held, *report.copies) if one.snapshot == snapshot)
            holders.append(Holder(report.address.host, report.address.port, tuple(parts)))
    left = {part for holder in holders for part in holder.parts} | set(own.values())
    return Parts(snapshot, own, holders, sorted(left), len(nodes))
