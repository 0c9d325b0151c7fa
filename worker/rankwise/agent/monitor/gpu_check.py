"""Runs nvidia-smi again after a failure, since CUDA does not say when a GPU has been lost."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import replace

from rankwise.agent import tasks
from rankwise.agent.setup.preflight import Inspection
from rankwise.diagnosis import hints
from rankwise.machine.gpus import Inventory, take_inventory
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.verdict import MESSAGE_BYTES, Cause, Verdict
from rankwise.text import one_line

_GPU_ERROR = re.compile(
    r"CUDA (driver |unknown )?error|Cuda failure|CU(BLAS|DNN)_STATUS|NCCL error"
    r"|CUDA driver initialization failed|No CUDA GPUs"
)


class GpuCheck:
    """Checks at most once in an attempt whether the node has lost a GPU.

    The monitor calls `consider` whenever it updates its verdicts. While `is_running`, the agent
    reports the node as busy, so that the attempt's verdict waits for the result.
    """

    def __init__(
        self, inspection: Inspection, position: NodePosition, on_end: Callable[[], None]
    ) -> None:
        """`inspection` is what the preflight saw, against which the GPUs are compared."""
        self._inspection, self._position, self._on_end = inspection, position, on_end
        self._failure: Verdict | None = None
        self._task: asyncio.Task[None] | None = None
        self.is_running = False
        self.fault: Verdict | None = None  # takes the place of the node's failure

    def consider(self, failure: Verdict | None, has_hung: bool) -> None:
        """Starts the check if a GPU may be to blame. It is too slow for every failure."""
        self._failure = failure
        has_gpu_error = (
            failure
            and failure.cause not in (Cause.GPU_FAULT, Cause.GPU_OUT_OF_MEMORY)
            and _GPU_ERROR.search(f"{failure.message} {failure.last_output} {failure.traceback}")
        )
        if (has_gpu_error or has_hung) and self._inspection.gpus and not self._task:
            self._task, self.is_running = tasks.start(self._run()), True

    async def _run(self) -> None:
        try:
            inventory = await asyncio.to_thread(take_inventory, self._inspection.env)
            self.fault = lost_gpu(self._inspection, inventory, self._position, self._failure)
        finally:
            self.is_running = False
        self._on_end()


def lost_gpu(
    before: Inspection, now: Inventory, position: NodePosition, failure: Verdict | None
) -> Verdict | None:
    """A `GpuFault` if nvidia-smi no longer has one of the GPUs that the preflight saw."""
    present = {gpu.uuid for gpu in now.gpus or ()}
    lost = {device: gpu for device, gpu in enumerate(before.gpus or ()) if gpu.uuid not in present}
    if not lost or now.gpus is None:  # with no list at all, nvidia-smi itself may be at fault
        return None
    (device, gpu), *more = lost.items()
    what = f"{len(lost)} GPUs" if more else f"GPU {gpu.index} ({gpu.uuid})"
    message = f"lost {what}; nvidia-smi says: {now.error_text or 'nothing of it'}"
    local_rank = 0 if position.procs_per_node == 1 else device
    rank = position.rank(local_rank) if not more and local_rank < position.procs_per_node else None
    is_same_rank = failure and failure.rank == rank and not failure.secondary
    return replace(
        failure if failure and is_same_rank else Verdict(Cause.GPU_FAULT),
        cause=Cause.GPU_FAULT,
        message=one_line(message, MESSAGE_BYTES),
        rank=rank,
        hint=hints.BROKEN_GPU,
        failed_ranks=None,
    )
