"""What the coordinator logs about where the job's ranks run, and how its nodes differ."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from rankwise.coordinator.membership import Member
from rankwise.protocol.messages import Hardware
from rankwise.text import name_nodes


class RankLog:
    """Remembers each node's machine and hardware, so that a restart logs only what has changed."""

    def __init__(self, procs_per_node: int) -> None:
        self._procs = procs_per_node
        self._logged: dict[int, tuple[str | None, Hardware]] = {}

    def new_lines(self, members: Mapping[int, Member]) -> list[str]:
        """Call it when an attempt starts."""
        lines: list[str] = []
        for node, member in sorted(members.items()):
            entry = member.join.machine, member.state.hardware
            if self._logged.get(node) != entry:
                self._logged[node] = entry
                lines += rank_map(node, *entry, self._procs)
        if not lines:
            return []
        states = {node: member.state for node, member in sorted(members.items())}
        drivers = {node: state.hardware.driver for node, state in states.items()}
        versions = {node: state.workspace_version for node, state in states.items()}
        warnings = mismatch("GPU drivers", drivers), mismatch("versions of the code", versions)
        return [*lines, *filter(None, warnings)]


def rank_map(node: int, machine: str | None, hardware: Hardware, procs: int) -> Iterator[str]:
    """One line for each rank of the node, with the device that it gets."""
    place, gpus = f"node {node}" + (f" ({machine})" if machine else ""), hardware.gpus
    for local_rank in range(procs):
        if gpus is None:
            device = "no NVIDIA GPU known"
        elif not gpus:
            device = "CPU"
        else:
            owned = range(len(gpus)) if procs == 1 else [local_rank]
            device = ", ".join(
                f"cuda:{index} ({gpus[index]})" for index in owned if index < len(gpus)
            )
        yield f"rank {node * procs + local_rank} is local rank {local_rank} of {place}: {device}"


def mismatch(what: str, by_node: Mapping[int, str | None]) -> str | None:
    """A warning if the nodes have different values. A node without one is left out."""
    nodes_with: dict[str, set[int]] = defaultdict(set)
    for node, value in by_node.items():
        if value:
            nodes_with[value].add(node)
    if len(nodes_with) < 2:
        return None
    found = "; ".join(f"{value} on {name_nodes(nodes)}" for value, nodes in nodes_with.items())
    return f"warning: the nodes have different {what}: {found}"
