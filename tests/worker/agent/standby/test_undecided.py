import pytest

from rankwise.agent.standby.undecided import undecided_variables
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.roster import Roster
from rankwise.startup import OF_SIZE, POSITION

CASES = {
    "without Kubernetes": (None, 3, True, set()),
    "a rigid job": (Roster(4, 4), 3, True, set()),
    "a rigid job's new pod": (Roster(4, 4), 3, False, set()),
    "a rigid job that is to grow": (Roster(6, 6), 3, True, OF_SIZE),
    "a node beside a spare": (Roster(4, 4, spares=1), 3, True, set()),
    "a spare": (Roster(4, 4, spares=1), 3, False, POSITION),
    "a node that a smaller job keeps": (Roster(4, 2), 1, True, OF_SIZE),
    "a node that may move down": (Roster(4, 2), 2, True, POSITION),
}


@pytest.mark.parametrize("case", CASES)
def test_a_standby_counts_on_what_is_unlikely_to_change(case):
    roster, node, has_node, expected = CASES[case]
    assert undecided_variables(roster, NodePosition(node, 4, 1), has_node) == expected
