"""The environment variables that tell a process its rank and its node."""

from dataclasses import dataclass

# Nobody else's value for these can be right, so ours always wins.
IDENTITY = frozenset(
    {
        *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
        *("ROLE_RANK", "ROLE_WORLD_SIZE", "NODE_RANK", "NNODES", "NPROC_PER_NODE"),
        *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"),
        *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
    }
)


@dataclass(frozen=True)
class NodePosition:
    """One node's place in the job."""

    node: int
    nodes: int
    procs_per_node: int

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs_per_node

    def rank(self, local_rank: int) -> int:
        return self.node * self.procs_per_node + local_rank


def node_identity(place: NodePosition) -> dict[str, str]:
    """The part that is the same for a node's whole life, and so can stand in its pod's spec."""
    values = {
        "NNODES": place.nodes,
        "NODE_RANK": place.node,
        "NPROC_PER_NODE": place.procs_per_node,
        "WORLD_SIZE": place.world_size,
        "LOCAL_WORLD_SIZE": place.procs_per_node,
        "GROUP_RANK": place.node,
        "GROUP_WORLD_SIZE": place.nodes,
    }
    return {name: str(value) for name, value in values.items()}
