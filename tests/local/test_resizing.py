"""Local jobs with spares or `minNodes`: agents are killed and replaced, and the size changes."""

import os
import re
import signal

import pytest

from rankwise.agent.process.process_tree import is_alive
from tests.support.jobs import IMPORT_TORCH, script
from tests.support.waiting import until

# Every rank says what it is, and takes steps until the test lets the job end.
STEPPING = """
import itertools, rankwise
print(f"attempt {ATTEMPT} of size {SIZE} in process {os.getpid()}", flush=True)
for step in itertools.takewhile(lambda _: not os.path.exists(os.environ["END"]), itertools.count()):
    rankwise.report(step=step)
    time.sleep(0.02)
"""
ALONE = f"SIZE = os.environ['WORLD_SIZE']{STEPPING}"
IN_A_GROUP = f"""
{IMPORT_TORCH}
dist.init_process_group("gloo")
dist.all_reduce(ones := torch.ones(1))
SIZE = int(ones){STEPPING}
dist.destroy_process_group()
"""
KEEPING = f"""
{IMPORT_TORCH}
import rankwise
dist.init_process_group("gloo")
state = rankwise.keep(weights=torch.ones(1))
print(f"attempt {{ATTEMPT}} of size {{dist.get_world_size()}} keeps its state", flush=True)
has_ended = torch.zeros(1)
while not has_ended:
    dist.all_reduce(has_ended.add_(os.path.exists(os.environ["END"])))
    time.sleep(0.02)
    state.commit()
dist.destroy_process_group()
"""


@pytest.fixture
def steer(local):
    def start(source=ALONE, held=(), **spec):
        return local.steer(script(source, **spec), held, END=str(local.folder / "end"))

    return start


def trains(run, attempt, size):
    run.wait_for(rf"attempt {attempt} of size {size} .*", size)
    return run.wait_for_status(phase="Running", attempt=attempt, nodes=size)


def finish(local, run):
    (local.folder / "end").touch()
    return run.finish().status


@pytest.mark.parametrize(("source", "lost"), [(IN_A_GROUP, 0), (ALONE, 1)], ids=["0", "1"])
def test_a_spare_takes_a_killed_agents_node_and_the_replacement_is_the_next_spare(
    local, steer, source, lost
):
    run = trains(steer(source, nodes=2, spareNodes=1), 0, 2).wait_for_status(spareNodes=1)
    rank = int(re.search(rf"\[rank {lost}\] attempt 0 .* process (\d+)", run.output)[1])
    run.hold(lost)
    os.kill(run.agent(lost), signal.SIGKILL)
    trains(run, 1, 2).wait_for_status(movedNodes={"2": lost}, spareNodes=0)
    assert not is_alive(rank)
    run.hold()
    run.wait_for_status(spareNodes=1)
    status = finish(local, run)
    assert (status["attempt"], status["restarts"], status["disruptions"]) == (1, 0, 1)
    assert [(one["cause"], one["nodeIndex"]) for one in status["failures"]] == [("NodeLost", lost)]


def test_a_job_shrinks_without_a_lost_agent_and_grows_back_with_its_replacement(local, steer):
    run = trains(steer(nodes=3, minNodes=2), 0, 3)
    run.hold(1)
    os.kill(run.agent(1), signal.SIGKILL)
    trains(run, 1, 2).wait_for_status(movedNodes={"2": 1})
    run.hold()
    trains(run, 2, 3)
    assert [failure["attempt"] for failure in finish(local, run)["failures"]] == [0]


def test_scaling_down_and_up_is_no_failure_and_the_surplus_agent_leaves(local, steer):
    run = trains(steer(KEEPING, nodes=2), 0, 2)
    surplus = run.agent(1)
    run.scale(1)
    trains(run, 1, 1)
    until(lambda: not is_alive(surplus), describe=lambda: run.output)
    run.scale(2)
    trains(run, 2, 2)
    status = finish(local, run)
    assert (status["failures"], status["disruptions"], status["restarts"]) == ([], 0, 0)
    assert "replacing" not in run.output


def test_a_job_neither_waits_for_its_spare_nor_notices_its_loss(local, steer):
    run = trains(steer(held=[1], spareNodes=1), 0, 1)
    run.hold()
    run.wait_for_status(spareNodes=1)
    os.kill(run.agent(1), signal.SIGKILL)
    run.logs("replacing pod 1")  # so the job ends while that agent is starting
    status = finish(local, run)
    assert (status["attempt"], status["failures"]) == (0, [])


def test_lost_agents_count_against_max_disruptions(local):
    job = script(ALONE, minNodes=1, failurePolicy={"maxDisruptions": 1})
    run = local.start(job, END=str(local.folder / "end"))
    for attempt in range(2):
        os.kill(run.wait_for(f"attempt {attempt} of .*").agent(0), signal.SIGKILL)
    assert "too many disruptions" in run.finish(1).status["message"]


def test_ctrl_c_stops_the_spares_too(local):
    run = local.start(script(ALONE, nodes=2, spareNodes=1), END=str(local.folder / "end"))
    run.wait_for("attempt 0 of .*", 2).ctrl_c()
    assert run.finish(130).status["failures"] == []
    assert "replacing" not in run.output
