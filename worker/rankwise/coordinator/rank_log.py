"""What node 0 logs about the job's nodes as a whole."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from rankwise.protocol.messages import Hardware
from rankwise.text import name_nodes


def rank_map(node: int, machine: str | None, hardware: Hardware, procs: int) -> Iterator[str]:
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


def mixed_drivers(nodes: Mapping[int, Hardware]) -> str | None:
    by_driver: dict[str, set[int]] = defaultdict(set)
    for node, hardware in nodes.items():
        if hardware.driver:
            by_driver[hardware.driver].add(node)
    if len(by_driver) < 2:
        return None
    found = "; ".join(f"{driver} on {name_nodes(users)}" for driver, users in by_driver.items())
    return f"warning: the nodes have different GPU drivers: {found}"
