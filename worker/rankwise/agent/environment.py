"""Each rank's environment: everything that torchrun would give it, and a little more."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import rankwise
from rankwise.protocol.config import AutoInit, JobConfig, Variable
from rankwise.startup import AUTO_INIT

# Nobody else's value for these can be right, so ours always wins.
IDENTITY = frozenset(
    {
        *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
        *("ROLE_RANK", "ROLE_WORLD_SIZE", "NODE_RANK", "NNODES", "NPROC_PER_NODE"),
        *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"),
        *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
    }
)

_STARTUP_FOLDER = str(Path(rankwise.__file__).parent / "startup")


@dataclass(frozen=True)
class Place:
    """One node's place in the job."""

    node: int
    nodes: int
    procs_per_node: int

    def rank(self, local_rank: int) -> int:
        return self.node * self.procs_per_node + local_rank


@dataclass(frozen=True)
class Rendezvous:
    """What changes from one attempt to the next."""

    attempt: int
    max_restarts: int
    host: str
    port: int


def node_identity(place: Place) -> dict[str, str]:
    """The part that is the same for a node's whole life, and so can stand in its pod's spec."""
    values = {
        "NNODES": place.nodes,
        "NODE_RANK": place.node,
        "NPROC_PER_NODE": place.procs_per_node,
        "WORLD_SIZE": place.nodes * place.procs_per_node,
        "LOCAL_WORLD_SIZE": place.procs_per_node,
        "GROUP_RANK": place.node,
        "GROUP_WORLD_SIZE": place.nodes,
    }
    return {name: str(value) for name, value in values.items()}


def rank_environment(
    job: JobConfig,
    place: Place,
    local_rank: int,
    rendezvous: Rendezvous,
    inherited: Mapping[str, str],
    scratch: Path,
) -> dict[str, str]:
    rank = place.rank(local_rank)
    defaults = {
        "ROLE_NAME": "default",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCHELASTIC_ERROR_FILE": str(scratch / f"error-{rendezvous.attempt}-{rank}.json"),
        "PYTHONUNBUFFERED": "1",  # torchrun passes -u, which would not reach behind a shell
    }
    if place.procs_per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    ours = {
        **node_identity(place),
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(place.nodes * place.procs_per_node),
        "MASTER_ADDR": rendezvous.host,
        "MASTER_PORT": str(rendezvous.port),
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": str(rendezvous.attempt),
        "TORCHELASTIC_MAX_RESTARTS": str(rendezvous.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # rank 0 hosts the store
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP_FOLDER, inherited.get("PYTHONPATH")])),
    }
    if job.auto_init != AutoInit.NONE:
        ours[AUTO_INIT] = job.auto_init.value
    agents_own = set(Variable)
    users = {name: value for name, value in inherited.items() if name not in agents_own}
    return defaults | users | ours


def expand(argument: str, env: Mapping[str, str]) -> str:
    """Replaces `$(NAME)` where NAME is set, unless written `$$(NAME)`. All else stays as it is."""

    def substitute(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if name not in env:
            return match[0]
        return match[0][1:] if escaped else env[name]

    return re.sub(r"(\$?)\$\(([\w.-]+)\)", substitute, argument)
