"""One rank of the test job. Attempt 0 measures and stages a crash; attempt 1 takes one step."""

import argparse
import os

import torch
import torch.distributed as dist

from . import measure, network, start_signal
from .measure import Rank
from .records import CRASH_EXIT_CODE, MACHINE_VARIABLE, Placement, emit

# Large enough that bandwidth, and not latency, sets an all-reduce's time.
GPU_BUFFER_MIB, CPU_BUFFER_MIB = 256, 8


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--gpus", type=int, required=True)
    parser.add_argument("--buffer-mib", type=int)
    parser.add_argument("--standby-seconds", type=int, help="without it, no restart is tested")
    options = parser.parse_args()

    # Rankwise times a restart up to the first optimizer step. An optimizer imports much of
    # PyTorch, so it is made before CUDA starts, where a standby can do the same.
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    index, nodes, procs = (int(os.environ[name]) for name in ("RANK", "NNODES", "LOCAL_WORLD_SIZE"))
    rank = Rank(index, nodes, procs, _bind_device(options.gpus))
    emit(_placement(rank))
    with network.NcclLog() as nccl_log:
        dist.init_process_group("nccl" if rank.has_gpu else "gloo")
        rank.total(0)
        optimizer.step()
        if options.standby_seconds is None:
            _measure(rank, options.buffer_mib, nccl_log)
        elif os.environ["RANKWISE_ATTEMPT"] == "0":
            start_signal.wait(rank, optimizer.step, options.standby_seconds)
            _measure(rank, options.buffer_mib, nccl_log)
            _stage_crash(rank)
        dist.destroy_process_group()


def _measure(rank: Rank, buffer_mib: int | None, nccl_log: network.NcclLog) -> None:
    measure.check_sum(rank)
    measure.time_matmul(rank)
    buffer_mib = buffer_mib or (GPU_BUFFER_MIB if rank.has_gpu else CPU_BUFFER_MIB)
    measure.time_all_reduces(rank, buffer_mib * 2**20)
    if rank.has_gpu:
        emit(network.describe(rank.index, nccl_log.text(), os.environ))
    rank.total(0)  # no rank leaves before all have printed their results


def _stage_crash(rank: Rank) -> None:
    """The last rank exits, and the others are left in a collective, as after a real crash."""
    if rank.index == rank.world_size - 1:
        os._exit(CRASH_EXIT_CODE)
    rank.total(0)


def _bind_device(gpus: int) -> torch.device:
    # Local mode empties this variable on a machine without GPUs.
    if not gpus or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return torch.device("cpu")
    if not (torch.backends.cuda.is_built() and dist.is_nccl_available()):
        raise RuntimeError(f"PyTorch {torch.__version__} was built without CUDA or NCCL")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def _placement(rank: Rank) -> Placement:
    gpu = torch.cuda.get_device_properties(rank.device) if rank.has_gpu else None
    return Placement(
        rank.index,
        rank.node,
        rank.index % rank.procs,
        os.environ[MACHINE_VARIABLE],
        str(torch.__version__),
        gpu=gpu.name if gpu else None,
        gpu_uuid=f"GPU-{gpu.uuid}" if gpu else None,
    )


if __name__ == "__main__":
    main()
