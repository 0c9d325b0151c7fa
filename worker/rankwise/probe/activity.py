"""What a rank is doing, judged by its main thread's stack."""

from collections.abc import Sequence

from rankwise.diagnosis.frames import Frame
from rankwise.protocol.rank_state import RankActivity

_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "batch_isend_irecv")
_COLLECTIVE_FILES = tuple(
    f"/torch/distributed/{name}.py"
    for name in ("distributed_c10d", "utils", "_functional_collectives")
)


def activity_of(stack: Sequence[Frame], is_recorded: bool) -> RankActivity:
    """Classifies a stack. `is_recorded` says whether the flight recorder tracks collectives."""
    if is_inside(stack, "init_process_group"):
        return RankActivity.IN_RENDEZVOUS
    # DTensor's collectives are operators, and so are called through this file.
    callers = [frame for frame in stack if not frame.file.endswith("/torch/_ops.py")]
    file, _, function = callers[-1] if callers else Frame("", 0, "")
    if file.endswith("/jax/_src/distributed.py"):
        return RankActivity.IN_RENDEZVOUS
    if file.endswith("/torch/utils/file_baton.py"):
        return RankActivity.IN_BUILD_LOCK
    if file.endswith(_COLLECTIVE_FILES):
        return (
            RankActivity.IN_COLLECTIVE
            if is_recorded and function not in _POINT_TO_POINT
            else RankActivity.IN_UNRECORDED_CALL
        )
    return (
        RankActivity.IN_UNRECORDED_CALL
        if "/torch/distributed/pipelining/" in file
        else RankActivity.BUSY
    )


def is_inside(stack: Sequence[Frame], function: str) -> bool:
    """Whether this function of PyTorch's is running."""
    return any(frame.function == function and "/torch/" in frame.file for frame in stack)
