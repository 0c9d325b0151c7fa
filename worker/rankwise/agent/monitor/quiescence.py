"""Decides whether a triage can end on this node: no rank is still working towards a failure."""

from collections.abc import Collection, Sequence

from rankwise.agent.monitor import rank_state
from rankwise.agent.monitor.probe_server import ProbedRank
from rankwise.agent.process import process_tree
from rankwise.agent.process.ranks import Ranks

# A rank spins while it waits for NCCL, so only its counts can show that it is waiting.
GPU_WAIT_SECONDS = 0.1


def is_quiescent(
    ranks: Ranks, procs: int, live: Sequence[ProbedRank], failed: Collection[int | None], now: float
) -> bool:
    """Whether each rank has failed or is waiting. One that is starting is judged by /proc."""
    if ranks.is_draining or any(
        _is_busy(probed, now) for probed in live if probed.hello.rank not in failed
    ):
        return False
    known = {*failed, *(probed.hello.rank for probed in live)}
    starting = [pid for rank, pid in ranks.running.items() if rank not in known]
    if ranks.has_launcher and len(known) < procs:
        starting = ranks.pids
    # A rank that is starting may be asleep only because it waits for a child, as rank 0 does when
    # it forks the store's process, or for the GIL that its probe holds.
    starting += [
        probed.hello.pid
        for probed in live
        if not probed.is_trainer and probed.hello.rank not in failed
    ]
    if not starting:
        return True
    tree = process_tree.ProcessTree()
    return not any(
        process_tree.is_runnable(process.pid) for pid in starting for process in tree.family(pid)
    )


def is_surveyed(probed: ProbedRank, now: float) -> bool:
    """Whether the rank has answered the survey, or is known to be unable to."""
    if probed.sample.is_final:
        return False  # its last collectives follow, and then its exit
    cannot_answer = rank_state.is_silent(probed, now) and (
        bool(probed.dump) or process_tree.is_stopped(probed.hello.pid)
    )
    return probed.sample.is_surveyed or cannot_answer


def _is_busy(probed: ProbedRank, now: float) -> bool:
    if probed.sample.awaits_gpu and now - probed.last_progress_at >= GPU_WAIT_SECONDS:
        return False
    return process_tree.is_runnable(probed.hello.pid, apart_from=probed.sample.probe_thread)
