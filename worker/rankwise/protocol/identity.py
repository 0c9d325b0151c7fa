"""Which ranks each pod runs, and the environment variables that tell a process so."""

from dataclasses import dataclass, field

# Rankwise's value for these always wins over the user's, since no other can be right.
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

    @property
    def ranks(self) -> range:
        return range(self.rank(0), self.rank(self.procs_per_node))

    def rank(self, local_rank: int) -> int:
        return self.node * self.procs_per_node + local_rank


@dataclass(frozen=True)
class Assignment:
    """The ranks of each pod in one attempt. The coordinator makes it, and agents follow it.

    A node runs in the pod with its own index, unless `moved` says otherwise. So the assignment
    stays small however many nodes there are. A pod that runs no node is a spare in this attempt.
    """

    nodes: int
    procs_per_node: int
    moved: dict[str, int] = field(default_factory=dict)  # a pod's index, and the node that it runs

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs_per_node

    @property
    def pods(self) -> list[int]:
        """The pod of each node."""
        moved = {node: int(pod) for pod, node in self.moved.items()}
        return [moved.get(node, node) for node in range(self.nodes)]

    def node_of(self, pod: int) -> int | None:
        is_in_place = pod < self.nodes and pod not in self.moved.values()
        return self.moved.get(str(pod), pod if is_in_place else None)

    def position_of(self, pod: int) -> NodePosition | None:
        node = self.node_of(pod)
        return None if node is None else NodePosition(node, self.nodes, self.procs_per_node)


def node_identity(position: NodePosition) -> dict[str, str]:
    """The variables that are the same for all of a node's ranks. Its pod's spec has them too."""
    values = {
        "NNODES": position.nodes,
        "NODE_RANK": position.node,
        "NPROC_PER_NODE": position.procs_per_node,
        "WORLD_SIZE": position.world_size,
        "LOCAL_WORLD_SIZE": position.procs_per_node,
        "GROUP_RANK": position.node,
        "GROUP_WORLD_SIZE": position.nodes,
    }
    return {name: str(value) for name, value in values.items()}
