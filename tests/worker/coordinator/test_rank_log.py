"""What node 0 logs about its nodes when an attempt starts."""

from rankwise.agent.setup.workspace import unpack
from rankwise.coordinator.rank_log import RankLog
from rankwise.protocol.config import JobConfig
from rankwise.protocol.messages import Hardware
from tests.support.coordinator import Job


def test_a_node_is_logged_again_only_on_another_machine():
    job, log = Job(machines="ab"), RankLog(procs_per_node=1)
    job.arrives(0), job.arrives(1)
    assert (len(log.new_lines(job.members)), log.new_lines(job.members)) == (2, [])
    job.machines[1] = "c"
    job.arrives(1, incarnation=1, hardware=Hardware(gpus=()))
    assert log.new_lines(job.members) == ["rank 1 is local rank 0 of node 1 (c): CPU"]


def test_nodes_with_different_drivers_or_code_get_a_warning(tmp_path):
    first, same, other = (
        unpack(JobConfig(("train",), files={"train.py": source}), tmp_path).version
        for source in ("a", "a", "b")
    )
    job = Job()
    job.arrives(0, hardware=Hardware(driver="550"), workspace_version=first)
    job.arrives(1, hardware=Hardware(driver="570"), workspace_version=same)
    assert RankLog(1).new_lines(job.members)[2:] == [
        "warning: the nodes have different GPU drivers: 550 on node 0; 570 on node 1"
    ]
    job.arrives(1, workspace_version=other)
    assert RankLog(1).new_lines(job.members)[2:] == [
        f"warning: the nodes have different versions of the code: {first} on node 0; "
        f"{other} on node 1"
    ]
