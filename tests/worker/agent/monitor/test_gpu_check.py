"""The check for lost GPUs after a failure."""

import pytest

from rankwise.agent.monitor.gpu_check import lost_gpu
from rankwise.agent.setup.preflight import Inspection
from rankwise.machine.gpus import Inventory, parse_inventory
from rankwise.machine.limits import read_limits
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.verdict import Cause, Verdict

GPUS = [f"{index}, GPU-{index}, NVIDIA H100, 570.86.15, 0, Disabled" for index in range(3)]
BEFORE = Inspection(
    parse_inventory("\n".join(GPUS)), read_limits(), {"CUDA_VISIBLE_DEVICES": "1,2"}
)
FAILURE = Verdict(Cause.EXCEPTION, "CUDA error: unknown error", rank=3, location="a.py:7")
UNKNOWN = "Unable to determine the device handle for GPU2: 0000:13:00.0: Unknown Error"
RESET = "2, GPU-2, NVIDIA H100, 570.86.15, [GPU requires reset], [GPU requires reset]"


def check(inventory):
    return lost_gpu(BEFORE, inventory, NodePosition(node=1, nodes=2, procs_per_node=2), FAILURE)


@pytest.mark.parametrize("last_line", [UNKNOWN, RESET, ""])
def test_a_lost_gpu_is_a_fault_of_the_rank_that_used_it(last_line):
    verdict = check(parse_inventory("\n".join([*GPUS[:2], last_line])))
    assert (verdict.cause, verdict.rank, verdict.location) == ("GpuFault", 3, "a.py:7")
    assert verdict.message.startswith("lost GPU 2 (GPU-2)")


def test_if_all_gpus_are_lost_no_rank_is_named():
    verdict = check(parse_inventory("No devices were found"))
    assert (verdict.cause, verdict.rank, verdict.location) == ("GpuFault", None, None)


@pytest.mark.parametrize(
    "inventory",
    [
        parse_inventory("\n".join(GPUS)),
        parse_inventory("\n".join([UNKNOWN, *GPUS[1:]])),
        Inventory(error_text="it gave no answer within 15 s"),
        parse_inventory("Failed to initialize NVML: Driver/library version mismatch"),
    ],
    ids=["all are there", "another job's is lost", "nvidia-smi is slow", "or out of order"],
)
def test_the_failure_is_kept_unless_one_of_the_jobs_gpus_is_certainly_lost(inventory):
    assert check(inventory) is None
