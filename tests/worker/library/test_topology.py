"""Which devices a process owns, and how it reads its position from a launcher's variables."""

import itertools

import pytest

from rankwise.errors import SetupError
from rankwise.library.ownership import Ownership
from rankwise.library.topology import Topology, read_topology, rendezvous_address
from rankwise.library.xla import coordinator_address


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 8, 16, 72])
def test_a_process_owns_all_gpus_if_alone_on_its_node_and_else_one(gpus):
    for nodes, procs in itertools.product([1, 2, 5], range(1, gpus + 1)):
        node = [Ownership(local_rank, procs, nodes * procs) for local_rank in range(procs)]
        expected = [[*range(gpus)]] if procs == 1 else [[index] for index in range(procs)]
        assert [list(ownership.devices(gpus)) for ownership in node] == expected
        assert {ownership.has_peers for ownership in node} == {(nodes, procs) != (1, 1)}


@pytest.mark.parametrize(
    ("ownership", "values"),
    [
        (Ownership(0, 1, 1), [None, None, None]),
        (Ownership(0, 1, 2), [None, None, "9"]),
        (Ownership(3, 4, 4), ["3", "4", "9"]),
    ],
)
def test_torch_xlas_variables_follow_the_ownership(ownership, values):
    names = ("PJRT_LOCAL_PROCESS_RANK", "PJRT_LOCAL_PROCESS_COUNT", "XLA_COORDINATOR_PORT")
    assert [ownership.pjrt_variables(9).get(name) for name in names] == values


def variables(text):
    return dict(word.split("=") for word in text.split())


BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=11 SLURM_TASKS_PER_NODE=4(x2),3 "
TASK = BATCH + "SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_NODEID=2 "
MPI = (
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 "
    "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4 "
)
LAUNCHERS = {
    "nothing": ("", Topology()),
    "not distributed": ("LOCAL_RANK=-1 RANK=-1", Topology()),
    "srun": (TASK, Topology(9, 11, 1, 3)),
    "a batch script": (BATCH + "SLURM_PROCID=0", Topology()),
    "an interactive shell": (TASK + "SLURM_PTY_PORT=1", Topology()),
    "mpirun": (MPI, Topology(5, 8, 1, 4)),
    "mpirun under Slurm": (TASK + MPI, Topology(5, 8, 1, 4)),
    "torchrun under srun": (TASK + "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0", Topology(2, 4, 0)),
    "global numbers copied from Slurm": (TASK + "RANK=9 WORLD_SIZE=11", Topology(9, 11, 1, 3)),
}


@pytest.mark.parametrize(("env", "topology"), LAUNCHERS.values(), ids=LAUNCHERS)
def test_the_innermost_launcher_gives_the_topology(env, topology):
    assert read_topology(variables(env)) == topology


def test_an_existing_group_gives_the_rank_and_the_launcher_adds_the_local_rank():
    assert read_topology({"LOCAL_RANK": "1"}, group=Topology(5, 8)) == Topology(5, 8, 1)


@pytest.mark.parametrize("visible", range(1, 9))
def test_no_rank_is_ever_wrapped_around_onto_anothers_gpu(visible):
    for rank in range(12):
        if rank < visible:
            assert list(Topology(rank, 12).own_gpus(visible, {})) == [rank]
        else:
            with pytest.raises(SetupError, match=rf"RANK is {rank}, .* sees {visible} GPU"):
                Topology(rank, 12).own_gpus(visible, {})


def test_an_ipv6_address_has_brackets_only_beside_a_port():
    env = {"MASTER_ADDR": "[fd00::1]", "MASTER_PORT": "100"}
    assert rendezvous_address(Topology(1, 2), env) == ("fd00::1", 100)
    assert coordinator_address(Topology(1, 2), env) == "[fd00::1]:101"
