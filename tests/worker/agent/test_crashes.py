"""An agent whose own code fails, or that is stopped before it has started."""

import json
import os
import signal
import sys

import pytest

from rankwise.protocol.config import JOB_FILE, Variable

# Runs the worker with one of its methods replaced by one that raises.
BROKEN_WORKER = """
import pkgutil, sys
from rankwise.agent.main import main

def broken(*_, **__):
    raise ValueError("a bug")

owner, _, method = sys.argv.pop(1).rpartition(".")
setattr(pkgutil.resolve_name(owner), method, broken)
main()
"""


@pytest.mark.parametrize(
    "method",
    [
        "rankwise.agent.monitor.monitor.Monitor.__init__",  # while it follows an order
        "rankwise.agent.monitor.monitor.Monitor._send_states",  # in a task
        "rankwise.agent.monitor.probe_server.ProbeServer._read",  # in a callback
    ],
)
def test_an_internal_error_ends_the_agent_with_a_reason(local, tmp_path, method):
    (tmp_path / "train.py").write_text("import time; time.sleep(600)")
    file = tmp_path / "termination-message"
    command = sys.executable, "-c", BROKEN_WORKER, method, "train.py"
    local.spawn(*command, **{Variable.TERMINATION_MESSAGE.value: str(file)}).finish(1)
    message = json.loads(file.read_text())
    assert (message["ran"], message["history"]["attempt"]) == (True, 0)
    assert message["unfit"]["message"].endswith("a bug")


def test_sigterm_is_handled_before_the_agent_has_started(local, tmp_path):
    """PID 1 would never get the signal without a handler, which the exit code shows it to have."""
    os.mkfifo(tmp_path / JOB_FILE)
    run = local.spawn(sys.executable, "-m", "rankwise", **{Variable.CONFIG.value: str(tmp_path)})
    with (tmp_path / JOB_FILE).open("w"):  # returns once the agent is reading its settings
        run.process.terminate()
        run.finish(128 + signal.SIGTERM)


# The preparation is the first of the agent's tasks to run, and may start a process at once.
STOPPED_AS_IT_PREPARES = """
import signal
from rankwise.agent.main import main
from rankwise.agent.setup.preparation import Preparation

async def get_ready(_):
    signal.raise_signal(signal.SIGTERM)

Preparation._get_ready = get_ready
main()
"""


def test_an_agent_that_may_have_a_child_stops_in_order_and_does_not_die_of_sigterm(local, tmp_path):
    (tmp_path / "train.py").touch()
    run = local.spawn(sys.executable, "-c", STOPPED_AS_IT_PREPARES, "train.py").finish(1)
    assert "Traceback" not in run.output
