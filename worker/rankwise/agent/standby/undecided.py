"""Decides which parts of a pod's position its standbys may count on."""

from rankwise.protocol.identity import NodePosition
from rankwise.protocol.roster import Roster
from rankwise.startup import OF_NODE, OF_SIZE, POSITION


def undecided_variables(
    roster: Roster | None, position: NodePosition, has_node: bool
) -> frozenset[str]:
    """The position variables that may well differ in the pod's next attempt.

    A standby pauses where an import reads one of these, so the rest of its imports is left to the
    rank. A wrong guess would cost all of them. `has_node` is about the latest attempt.
    """
    if not roster:
        return frozenset()
    if roster.is_elastic and not has_node:
        return POSITION
    may_resize = not roster.min_nodes == roster.nodes == position.nodes
    may_move = position.node >= roster.min_nodes
    return frozenset([*(OF_SIZE if may_resize else ()), *(OF_NODE if may_move else ())])
