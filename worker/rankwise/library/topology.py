"""This process's position in the job, read from whichever launcher started it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rankwise.errors import SetupError
from rankwise.library.ownership import Ownership
from rankwise.machine.gpus import VISIBILITY_VARIABLES
from rankwise.text import count

DEFAULT_PORT = 29500
_SLURM_INTERACTIVE_STEP = str(0xFFFFFFFA)


@dataclass(frozen=True)
class Topology:
    """A process's global and local rank. The local numbers are None if no launcher gave them."""

    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    local_world_size: int | None = None

    def ownership(self, gpus: int = 0) -> Ownership:
        """Fills in missing local numbers: the local rank is the rank, and each GPU has a rank."""
        local_rank = self.rank if self.local_rank is None else self.local_rank
        likely = min(self.world_size, gpus) if gpus else self.world_size
        return Ownership(
            local_rank, max(self.local_world_size or likely, local_rank + 1), self.world_size
        )

    def own_gpus(self, visible: int, env: Mapping[str, str]) -> range:
        """The indices of this rank's GPUs among the `visible` ones. Raises if there are too few."""
        if visible == 1 and is_shown_one_gpu(env):
            return range(1)
        ownership = self.ownership(visible)
        if ownership.local_rank < visible:
            return ownership.devices(visible)
        seen = f"but this process sees {count(visible, 'GPU')}"
        if self.local_rank is None:
            raise SetupError(
                f"LOCAL_RANK is not set and RANK is {self.rank}, {seen}; "
                "set LOCAL_RANK to this rank's place on its own machine"
            )
        raise SetupError(
            f"LOCAL_RANK is {self.local_rank}, {seen}; start at most {count(visible, 'rank')} on "
            "this machine (procsPerNode), or give it more GPUs"
        )


def is_shown_one_gpu(env: Mapping[str, str]) -> bool:
    """Whether exactly one GPU is visible by choice, as when a launcher gives each rank its own."""
    return any(re.fullmatch("[^,]+", env.get(name, "")) for name in VISIBILITY_VARIABLES)


def whole_number(env: Mapping[str, str], name: str) -> int | None:
    """The variable's value, or None if it is unset or empty. Raises if it is no whole number."""
    text = env.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise SetupError(f"{name} is {text!r}, but must be a whole number from 0")
    return int(text)


def read_topology(env: Mapping[str, str], group: Topology | None = None) -> Topology:
    """Reads the variables of torchrun, Open MPI or Slurm.

    `group` is the position in a process group that exists already, which overrides them.
    """
    # Innermost first: torchrun runs under mpirun or srun, and mpirun runs under Slurm.
    found = [given for read in (_torchrun, _open_mpi, _slurm) if (given := read(env, group))]
    if not (group or found) and (size := whole_number(env, "WORLD_SIZE") or 1) > 1:
        raise SetupError(f"WORLD_SIZE is {size} but RANK is not set; set both or neither")
    topology = group or next(iter(found), Topology())
    if topology.rank >= topology.world_size:
        raise SetupError(
            f"RANK is {topology.rank}, but must be below WORLD_SIZE, which is {topology.world_size}"
        )
    # Scripts often copy only the global numbers from their launcher's variables.
    for other in found:
        if (other.rank, other.world_size) == (topology.rank, topology.world_size):
            if topology.local_rank is None:
                topology = replace(topology, local_rank=other.local_rank)
            if topology.local_world_size is None:
                topology = replace(topology, local_world_size=other.local_world_size)
    return topology


def rendezvous_address(topology: Topology, env: Mapping[str, str]) -> tuple[str, int] | None:
    """The host and port on which rank 0 listens, or None if the host is unknown.

    Slurm and Open MPI do not say, so every rank derives the same address from their variables.
    """
    host, port = env.get("MASTER_ADDR"), whole_number(env, "MASTER_PORT")
    if not host and topology.local_world_size == topology.world_size:
        host = "127.0.0.1"
    # The first of a list such as gpu[03-05,09],big1.
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env.get("SLURM_STEP_NODELIST", ""))
    host = host or nodes.partition(",")[0]
    if not host:
        return None
    job = whole_number(env, "SLURM_JOB_ID")  # so that two jobs on a machine get different ports
    return host.strip("[]"), port or (DEFAULT_PORT if job is None else 20000 + job % 10000)


def _torchrun(env: Mapping[str, str], group: Topology | None) -> Topology | None:
    # torch.distributed.launch and others write -1 for "not distributed".
    env = {name: value for name, value in env.items() if value != "-1"}
    rank, size = whole_number(env, "RANK"), whole_number(env, "WORLD_SIZE")
    if rank is None:
        if not group and (size != 1 or "LOCAL_RANK" not in env):
            return None
        rank = group.rank if group else 0
    size = size or (group.world_size if group else 1)
    return Topology(
        rank, size, whole_number(env, "LOCAL_RANK"), whole_number(env, "LOCAL_WORLD_SIZE")
    )


def _open_mpi(env: Mapping[str, str], _: Topology | None) -> Topology | None:
    parts = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    rank, size, *local = (whole_number(env, f"OMPI_COMM_WORLD_{part}") for part in parts)
    return None if rank is None or not size else Topology(rank, size, *local)


def _slurm(env: Mapping[str, str], _: Topology | None) -> Topology | None:
    rank = whole_number(env, "SLURM_PROCID")
    size = whole_number(env, "SLURM_STEP_NUM_TASKS") or whole_number(env, "SLURM_NTASKS")
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID"))
    # A batch script or an interactive shell has the job's task count, but is one process.
    is_alone = "SLURM_PTY_PORT" in env or step == _SLURM_INTERACTIVE_STEP
    if rank is None or not size or is_alone or ("SLURM_JOB_ID" in env and step is None):
        return None
    # Such as 4(x2),3 for four tasks on each of two nodes and three on the last.
    layout = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    tasks = [int(number) for number, times in runs for _ in range(int(times or 1))]
    node = whole_number(env, "SLURM_NODEID") or 0
    local_size = tasks[node] if node < len(tasks) else None
    return Topology(rank, size, whole_number(env, "SLURM_LOCALID"), local_size)
