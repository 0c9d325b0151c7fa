"""Names the slow GPUs, links and machines in a complete set of measurements."""

import collections
from collections.abc import Hashable, Iterator, Sequence

from rankwise_cli.doctor import outliers
from rankwise_cli.doctor.benchmark.records import GPU_PAIR, NODE, NODE_PAIR, Placement
from rankwise_cli.doctor.findings import Finding, Severity
from rankwise_cli.doctor.observations import Observations

# Shares of the usual speed. They leave room for the spread among sound GPUs at their power limit,
# and for other traffic, while a link that has lost half of its lanes still falls below them.
SLOW_MATMUL, SLOW_BANDWIDTH = 0.75, 0.7
# A single pair is timed once, and may have shared a path through the switches.
SLOW_PAIR = 0.5
# CPUs are shared with other pods, and Gloo's speed depends on them, so only a wide gap counts.
SLOW_ON_CPUS = 0.25
MAX_PAIRS_NAMED = 5


def compare(seen: Observations) -> list[Finding]:
    comparison = _Comparison(seen)
    gpu_links = list(comparison.gpu_links())
    insides = list(comparison.node_interiors(_nodes_of(gpu_links)))
    # A node that is slow inside slows every pair that it is in, whatever its network does.
    network = comparison.network(_nodes_of([*gpu_links, *insides]))
    return [*comparison.matmuls(), *gpu_links, *insides, *network, *comparison.limits()]


def figure(number: float) -> str:
    """Three significant digits, which is as much as a short measurement can claim."""
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def _nodes_of(findings: Sequence[Finding]) -> set[int]:
    return {node for finding in findings for node in finding.nodes}


class _Comparison:
    """Holds the job's layout, so that each speed is compared only with those of like hardware."""

    def __init__(self, seen: Observations) -> None:
        self._seen, self._ranks = seen, seen.placements
        self._nodes: dict[int, list[Placement]] = collections.defaultdict(list)
        for _, rank in sorted(self._ranks.items()):
            self._nodes[rank.node].append(rank)
        self._machines = {node: ranks[0].machine for node, ranks in self._nodes.items()}
        self._gpu_models = {index: rank.gpu for index, rank in self._ranks.items()}
        self._node_models = {
            node: tuple(rank.gpu for rank in ranks) for node, ranks in self._nodes.items()
        }
        self._has_gpus = any(self._gpu_models.values())
        # On CPUs even a wide gap may come from a busy neighbour, so it proves no fault.
        self._severity = Severity.FAULT if self._has_gpus else Severity.WARNING

    def matmuls(self) -> Iterator[Finding]:
        speeds = {rank: matmul.tflops for rank, matmul in self._seen.matmuls.items()}
        for slow in outliers.slow_members(speeds, self._gpu_models, self._threshold(SLOW_MATMUL)):
            rank = self._ranks[slow.members[0]]
            message = (
                f"{self._name_rank(rank)} multiplies at {figure(slow.speed)} TFLOPS, {slow.share} "
                f"of the {figure(slow.usual)} that is usual for {rank.gpu or 'a rank'} in this job"
            )
            if rank.gpu:
                remedy = (
                    "on that machine, look for throttling or a low power limit with `nvidia-smi "
                    "-q -d PERFORMANCE,POWER,TEMPERATURE`, and for another process on the GPU"
                )
                yield self._about_rank("SlowGpu", message, remedy, rank)
            else:
                remedy = "its CPU is busy or of a slower model; reserve cores with --cpu"
                yield self._about_rank("SlowCpu", message, remedy, rank)

    def gpu_links(self) -> Iterator[Finding]:
        """Within each node, a GPU that is slow with every other."""
        by_node: dict[int, dict[outliers.Pair, float]] = collections.defaultdict(dict)
        for pair, speed in self._seen.bandwidths(GPU_PAIR).items():
            by_node[self._ranks[pair[0]].node][pair] = speed
        for speeds in by_node.values():
            for slow in outliers.slow_in_every_pair(speeds, self._gpu_models, SLOW_BANDWIDTH):
                rank = self._ranks[slow.members[0]]
                message = (
                    f"{self._name_rank(rank)} reaches at most {figure(slow.speed)} GB/s with any "
                    f"GPU of its node, {slow.share} of the {figure(slow.usual)} between the others"
                )
                remedy = (
                    "on that machine, check the GPU's links with `nvidia-smi nvlink --status` and "
                    "its PCIe width with `nvidia-smi -q`; `nvidia-smi topo -m` shows the wiring"
                )
                yield self._about_rank("SlowGpuLink", message, remedy, rank)

    def node_interiors(self, explained: set[int]) -> Iterator[Finding]:
        """A node whose own ranks are slower together than those of like nodes."""
        speeds = {members[0]: speed for members, speed in self._seen.bandwidths(NODE).items()}
        for slow in outliers.slow_members(
            speeds, self._node_models, self._threshold(SLOW_BANDWIDTH)
        ):
            if (node := slow.members[0]) in explained:
                continue
            message = (
                f"the ranks of {self._name_node(node)} reach {figure(slow.speed)} GB/s among "
                f"themselves, {slow.share} of the {figure(slow.usual)} within like nodes"
            )
            remedy = (
                "compare `nvidia-smi topo -m` and `nvidia-smi nvlink --status` with another "
                "machine's; a pod with only some of a machine's GPUs may have got distant ones"
                if self._has_gpus
                else "its CPUs are busy or of a slower model; reserve cores with --cpu"
            )
            yield self._about_nodes(self._severity, "SlowWithinNode", message, remedy, [node])

    def network(self, explained: set[int]) -> Iterator[Finding]:
        """A node that is slow with every partner, and then any other slow pairs."""
        pods_on = collections.Counter(self._machines.values())
        # Nodes on one machine share its network cards, and need none to reach each other.
        kinds: dict[int, Hashable] = {
            node: (models, pods_on[self._machines[node]])
            for node, models in self._node_models.items()
        }
        speeds = {
            pair: speed
            for pair, speed in self._seen.bandwidths(NODE_PAIR).items()
            if explained.isdisjoint(pair)
            and (len(pods_on) == 1 or self._machines[pair[0]] != self._machines[pair[1]])
        }
        named = set()
        for slow in outliers.slow_in_every_pair(speeds, kinds, self._threshold(SLOW_BANDWIDTH)):
            named.add(node := slow.members[0])
            message = (
                f"{self._name_node(node)} reaches at most {figure(slow.speed)} GB/s with any node "
                f"that it met, {slow.share} of the {figure(slow.usual)} between the others"
            )
            remedy = (
                "check that machine's network cards, cables and switch ports (`ibstat`, "
                "`ethtool`), and keep jobs off it meanwhile with `kubectl cordon`"
            )
            yield self._about_nodes(self._severity, "SlowMachine", message, remedy, [node])
        rest = {pair: speed for pair, speed in speeds.items() if named.isdisjoint(pair)}
        if links := list(outliers.slow_pairs(rest, kinds, self._threshold(SLOW_PAIR))):
            yield self._slow_links(sorted(links, key=lambda link: link.speed))

    def limits(self) -> Iterator[Finding]:
        """What this job was too small to show."""
        if len(self._nodes) == 2:
            message = "two nodes are too few to tell whether their link, or either one, is slow"
            remedy = "compare the bandwidth with your network's rating, or run with --nodes 3"
            yield Finding(Severity.NOTE, "TooFewNodes", message, remedy)
        if len(self._nodes) > 1 and len(set(self._machines.values())) == 1:
            message = "all nodes were on one machine, so no network between machines was tested"
            yield Finding(Severity.NOTE, "OneMachine", message)
        counts = collections.Counter(filter(None, self._gpu_models.values()))
        if alone := sorted(model for model, number in counts.items() if number == 1):
            message = f"there is no second {' or '.join(alone)} to compare its speed with"
            yield Finding(Severity.NOTE, "TooFewGpus", message)
        if len(counts) > 1:
            models = ", ".join(f"{number} x {model}" for model, number in sorted(counts.items()))
            message = f"the GPUs differ ({models}), so each was compared only with its own model"
            remedy = "training runs at the slowest one's pace; a profile can select one model"
            yield Finding(Severity.NOTE, "MixedGpus", message, remedy)

    def _threshold(self, on_gpus: float) -> float:
        return on_gpus if self._has_gpus else SLOW_ON_CPUS

    def _slow_links(self, links: Sequence[outliers.Outlier]) -> Finding:
        named = [
            f"{' and '.join(map(self._name_node, link.members))} reach {figure(link.speed)} GB/s, "
            f"{link.share} of the usual {figure(link.usual)}"
            for link in links[:MAX_PAIRS_NAMED]
        ]
        if more := len(links) - len(named):
            named.append(f"and {more} more")
        message = f"slow links that no one machine explains: {'; '.join(named)}"
        remedy = (
            "run again to rule out other traffic; if it stays, check the switches between those "
            "machines, or keep jobs within one rack or zone"
        )
        nodes = sorted({node for link in links for node in link.members})
        return self._about_nodes(Severity.WARNING, "SlowLink", message, remedy, nodes)

    def _name_node(self, node: int) -> str:
        return f"node {node} ({self._machines[node]})"

    def _name_rank(self, rank: Placement) -> str:
        name = f"rank {rank.rank} on {self._name_node(rank.node)}"
        return f"cuda:{rank.local_rank} ({rank.gpu_uuid}) of {name}" if rank.gpu else name

    def _about_rank(self, reason: str, message: str, remedy: str, rank: Placement) -> Finding:
        return Finding(
            self._severity, reason, message, remedy, (rank.rank,), (rank.node,), (rank.machine,)
        )

    def _about_nodes(
        self, severity: Severity, reason: str, message: str, remedy: str, nodes: Sequence[int]
    ) -> Finding:
        machines = tuple(dict.fromkeys(self._machines[node] for node in nodes))
        return Finding(severity, reason, message, remedy, (), tuple(nodes), machines)
