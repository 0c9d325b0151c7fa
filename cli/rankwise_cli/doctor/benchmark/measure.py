"""The measurements that one rank takes: a checked sum, matmuls, and timed all-reduces."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from . import pairs
from .records import GPU_PAIR, NODE, NODE_PAIR, WORLD, AllReduce, Matmul, SumCheck, emit

# A batch is long enough to hide the cost of launching and synchronizing. The fastest batch counts,
# since a neighbour on the machine or the network can only make one slower.
BATCHES, BATCH_SECONDS, MAX_REPEATS = 5, 0.1, 200
# Three matrices of 8192 x 8192 halves take 384 MiB, and keep any GPU's tensor cores busy.
GPU_MATRIX, CPU_MATRIX = 8192, 512
# Lets a GPU's clock rise from idle and settle at its power limit.
GPU_WARM_UP_SECONDS = 1.0
CHECKED_ELEMENTS = 2**20


@dataclass(frozen=True)
class Rank:
    """This process's place in the job."""

    index: int
    nodes: int
    procs: int  # on each node
    device: torch.device

    @property
    def node(self) -> int:
        return self.index // self.procs

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    def ranks_of(self, *nodes: int) -> list[int]:
        return [node * self.procs + local for node in nodes for local in range(self.procs)]

    def synchronize(self) -> None:
        if self.has_gpu:
            torch.cuda.synchronize(self.device)

    def total(self, number: int, group: dist.ProcessGroup | None = None) -> int:
        """The sum of every member's number. It returns only once all of them have called it."""
        tensor = torch.tensor([number]).to(self.device)
        dist.all_reduce(tensor, group=group)
        return int(tensor.cpu())


def check_sum(rank: Rank) -> None:
    """The values are small whole numbers, so float32 adds them exactly in any order."""
    pattern = (torch.arange(CHECKED_ELEMENTS) % 61).float()
    offsets = [index % 64 + 1 for index in range(rank.world_size)]
    tensor = (pattern + offsets[rank.index]).to(rank.device)
    dist.all_reduce(tensor)
    wrong = tensor.cpu() != pattern * rank.world_size + sum(offsets)
    emit(SumCheck(rank.index, int(wrong.sum()), CHECKED_ELEMENTS))


def time_matmul(rank: Rank) -> None:
    size, dtype = CPU_MATRIX, torch.float32
    if rank.has_gpu:
        has_bfloat16 = torch.cuda.get_device_capability(rank.device)[0] >= 8
        size, dtype = GPU_MATRIX, torch.bfloat16 if has_bfloat16 else torch.float16
    # Zeros would draw less power than real data, and so hide a GPU that throttles.
    left, right = (torch.randn(size, size, dtype=dtype, device=rank.device) for _ in range(2))
    product = torch.empty_like(left)

    def multiply() -> None:
        torch.mm(left, right, out=product)

    _time(rank, multiply, 1)  # loads the kernel
    warm_at = time.monotonic() + (GPU_WARM_UP_SECONDS if rank.has_gpu else 0)
    repeats = _repeats(_time(rank, multiply, 1))
    while time.monotonic() < warm_at:
        _time(rank, multiply, repeats)
    seconds = min(_time(rank, multiply, repeats) for _ in range(BATCHES))
    emit(Matmul(rank.index, str(dtype).removeprefix("torch."), 2 * size**3 / seconds / 1e12))


def time_all_reduces(rank: Rank, size: int) -> None:
    """Among all ranks, within each node, between pairs of nodes, and between pairs of GPUs.

    Every rank must call it. A group that is the same as an earlier one is not timed again.
    """
    if rank.world_size == 1:
        return
    buffer = torch.zeros(size // 4, dtype=torch.float32, device=rank.device)

    def take_part(scope: str, members: Sequence[int], ranks: Sequence[int]) -> None:
        """One round. All groups of a round run together, and a rank with no group sits it out."""
        rank.total(0)
        group = None
        if scope != WORLD:
            # Only members make the group, so the cost does not grow with the job. Newer versions
            # of PyTorch name it by how many groups a rank has made, so an idle rank makes one too.
            group = dist.new_group(ranks or [rank.index], use_local_synchronization=True)
        if ranks:
            seconds = _time_all_reduce(rank, buffer, group, len(ranks))
            if rank.index == ranks[0]:
                emit(AllReduce(scope, tuple(members), len(ranks), size, seconds))
        if group is not None:
            dist.destroy_process_group(group)  # each communicator holds GPU memory

    take_part(WORLD, (), range(rank.world_size))
    if rank.nodes > 1 and rank.procs > 1:
        take_part(NODE, [rank.node], rank.ranks_of(rank.node))
    if rank.nodes > 2:
        for node_pairs in pairs.rounds(rank.nodes, pairs.NODE_ROUNDS):
            nodes = _own_pair(node_pairs, rank.node)
            take_part(NODE_PAIR, nodes, rank.ranks_of(*nodes))
    if rank.has_gpu and rank.procs > 2:
        first = rank.node * rank.procs
        for gpu_pairs in pairs.rounds(rank.procs, pairs.GPU_ROUNDS):
            ranks = [first + local for local in _own_pair(gpu_pairs, rank.index - first)]
            take_part(GPU_PAIR, ranks, ranks)


def _own_pair(candidates: Sequence[tuple[int, int]], member: int) -> tuple[int, ...]:
    return next((pair for pair in candidates if member in pair), ())


def _time_all_reduce(
    rank: Rank, buffer: torch.Tensor, group: dist.ProcessGroup | None, members: int
) -> float:
    def reduce() -> None:
        dist.all_reduce(buffer, group=group)

    _time(rank, reduce, 1)  # NCCL connects on first use
    # Members must make the same number of calls, so they take the mean of their estimates.
    repeats = rank.total(_repeats(_time(rank, reduce, 1)), group) // members
    return min(_time(rank, reduce, repeats) for _ in range(BATCHES))


def _repeats(seconds: float) -> int:
    """How many calls of that length fill a batch."""
    return min(math.ceil(BATCH_SECONDS / seconds), MAX_REPEATS)


def _time(rank: Rank, operation: Callable[[], None], repeats: int) -> float:
    """Seconds for each call. A call on a GPU only queues its work, so this waits at both ends."""
    rank.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        operation()
    rank.synchronize()
    return (time.perf_counter() - began) / repeats
