"""Looks at a node's GPUs again after a failure, since CUDA does not say when one has been lost."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import replace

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
    """At most one run of nvidia-smi for an attempt. The node counts as busy until it has ended."""

    def __init__(
        self, inspection: Inspection, place: NodePosition, on_end: Callable[[], None]
    ) -> None:
        """`inspection` is the preflight's."""
        self._inspection, self._place, self._on_end = inspection, place, on_end
        self._failure: Verdict | None = None
        self._task: asyncio.Task[None] | None = None
        self.is_running = False
        self.fault: Verdict | None = None  # takes the place of the node's failure

    def consider(self, failure: Verdict | None, has_hung: bool) -> None:
        """Starts the check if a GPU may be to blame. It can take seconds, so others do without."""
        self._failure = failure
        has_gpu_error = (
            failure
            and failure.cause not in (Cause.GPU_FAULT, Cause.GPU_OUT_OF_MEMORY)
            and _GPU_ERROR.search(f"{failure.message} {failure.last_output} {failure.traceback}")
        )
        if (has_gpu_error or has_hung) and self._inspection.gpus and not self._task:
            self._task, self.is_running = asyncio.create_task(self._run()), True

    async def _run(self) -> None:
        try:
            inventory = await asyncio.to_thread(take_inventory, self._inspection.env)
            self.fault = lost_gpu(self._inspection, inventory, self._place, self._failure)
        finally:
            self.is_running = False
        self._on_end()


def lost_gpu(
    before: Inspection, now: Inventory, place: NodePosition, failure: Verdict | None
) -> Verdict | None:
    """A `GpuFault` if nvidia-smi no longer has one of the GPUs that the preflight saw."""
    present = {gpu.uuid for gpu in now.gpus or ()}
    lost = {device: gpu for device, gpu in enumerate(before.gpus or ()) if gpu.uuid not in present}
    if not lost or now.gpus is None:  # which may be nvidia-smi's own trouble
        return None
    (device, gpu), *more = lost.items()
    what = f"{len(lost)} GPUs" if more else f"GPU {gpu.index} ({gpu.uuid})"
    message = f"lost {what}; nvidia-smi says: {now.complaint or 'nothing of it'}"
    local_rank = 0 if place.procs_per_node == 1 else device
    rank = place.rank(local_rank) if not more and local_rank < place.procs_per_node else None
    is_its_own = failure and failure.rank == rank and not failure.secondary
    return replace(
        failure if failure and is_its_own else Verdict(Cause.GPU_FAULT),
        cause=Cause.GPU_FAULT,
        message=one_line(message, MESSAGE_BYTES),
        rank=rank,
        hint=hints.BROKEN_GPU,
        alike=None,
    )
