from pathlib import Path

import pytest

from rankwise.agent.settings import Settings
from rankwise.agent.setup.launches import launches
from rankwise.agent.setup.preflight import Inspection
from rankwise.agent.setup.workspace import Workspace
from rankwise.errors import SetupError
from rankwise.machine.gpus import Inventory
from rankwise.machine.limits import read_limits
from rankwise.protocol.config import JobConfig
from rankwise.protocol.history import History, Policy
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.messages import Action, Order, Store
from rankwise.protocol.roster import Roster

# What `prepare` has exported in the spare pod of a job of 4 nodes.
EXPORTED = {"NODE_RANK": "4", "NNODES": "4", "WORLD_SIZE": "4", "RANK": "4", "SIZE": "4"}


def launch_as_node_1_of_3(nnodes, roster, attempt):
    command = ("torchrun", f"--nnodes={nnodes}", "--no-python", "echo", "$(NODE_RANK)/$(NNODES)")
    position, policy = NodePosition(1, 3, 1), Policy(roster=roster)
    settings = Settings(
        JobConfig(command), position, "", "", 0, Path(), policy, address="127.0.0.1"
    )
    order = Order(Action.RUN, History(attempt=attempt), 1, 1, Store(29500))
    inspection = Inspection(Inventory(None), read_limits(), EXPORTED)
    [launch] = launches(settings, Workspace(Path()), inspection, order, "127.0.0.1")
    return launch


@pytest.mark.parametrize(
    ("nnodes", "roster", "attempt"),
    [
        pytest.param("4", Roster(4, 2, generation=1), 0, id="started with fewer nodes"),
        pytest.param("4", Roster(3, 3, generation=2), 0, id="scaled before it started"),
        pytest.param("1:2", Roster(3, 3), 1, id="scaled while it ran"),
        pytest.param("$(NNODES)", Roster(3, 3, generation=1), 0, id="from the variable"),
    ],
)
def test_the_attempts_position_wins_over_torchruns_flag_and_prepare(nnodes, roster, attempt):
    launch = launch_as_node_1_of_3(nnodes, roster, attempt)
    assert launch.command == ("echo", "1/3")
    assert [launch.env[name] for name in ("RANK", "WORLD_SIZE")] == ["1", "3"]


def test_a_flag_that_contradicts_the_submitted_size_is_refused():
    with pytest.raises(SetupError, match="--nnodes is 4 but nodes is 3"):
        launch_as_node_1_of_3("$(SIZE)", Roster(3, 3, generation=1), 0)
