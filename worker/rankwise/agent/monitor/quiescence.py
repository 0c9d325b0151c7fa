"""Whether each of a node's ranks has failed or is waiting, so that none is about to fail alike."""

from collections.abc import Collection, Sequence

from rankwise.agent.monitor import rank_state
from rankwise.agent.monitor.probe_server import ProbedRank
from rankwise.agent.process import process_tree
from rankwise.agent.process.ranks import Ranks

# A rank spins while it waits for NCCL, so only its counts can show that it is waiting.
GPU_WAIT_SECONDS = 0.1


def is_at_rest(
    ranks: Ranks, procs: int, live: Sequence[ProbedRank], failed: Collection[int | None], now: float
) -> bool:
    if ranks.is_draining or any(_is_busy(it, now) for it in live if it.hello.rank not in failed):
        return False
    known = {*failed, *(it.hello.rank for it in live)}
    starting = [pid for rank, pid in ranks.running.items() if rank not in known]
    if ranks.has_launcher and len(known) < procs:
        starting = ranks.pids
    if not starting:
        return True
    tree = process_tree.ProcessTree()
    return not any(process_tree.is_runnable(it.pid) for pid in starting for it in tree.family(pid))


def is_surveyed(probed: ProbedRank, now: float) -> bool:
    if probed.sample.is_goodbye:
        return False  # its last collectives follow, and then its exit
    is_mute = rank_state.is_silent(probed, now) and (
        bool(probed.dump) or process_tree.is_stopped(probed.hello.pid)
    )
    return probed.sample.is_surveyed or is_mute


def _is_busy(probed: ProbedRank, now: float) -> bool:
    if probed.sample.awaits_gpu and now - probed.moved >= GPU_WAIT_SECONDS:
        return False
    return process_tree.is_runnable(probed.hello.pid, apart_from=probed.sample.thread)
