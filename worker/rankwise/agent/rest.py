"""Whether each of a node's ranks has failed or is waiting, so that none is about to fail alike."""

from collections.abc import Collection, Sequence

from rankwise.agent import processes, sightings
from rankwise.agent.probes import Subject
from rankwise.agent.ranks import Ranks

# A rank spins while it waits for NCCL, so only its counts can show that it is waiting.
GPU_WAIT_SECONDS = 0.1


def is_at_rest(
    ranks: Ranks, procs: int, live: Sequence[Subject], failed: Collection[int | None], now: float
) -> bool:
    if ranks.is_draining or any(_is_busy(it, now) for it in live if it.hello.rank not in failed):
        return False
    known = {*failed, *(it.hello.rank for it in live)}
    starting = [pid for rank, pid in ranks.running.items() if rank not in known]
    if ranks.has_launcher and len(known) < procs:
        starting = ranks.pids
    if not starting:
        return True
    tree = processes.Tree()
    return not any(processes.is_runnable(it.pid) for pid in starting for it in tree.family(pid))


def is_surveyed(subject: Subject, now: float) -> bool:
    if subject.sample.is_goodbye:
        return False  # its last collectives follow, and then its exit
    is_mute = sightings.is_silent(subject, now) and (
        bool(subject.dump) or processes.is_stopped(subject.hello.pid)
    )
    return subject.sample.is_surveyed or is_mute


def _is_busy(subject: Subject, now: float) -> bool:
    if subject.sample.awaits_gpu and now - subject.moved >= GPU_WAIT_SECONDS:
        return False
    return processes.is_runnable(subject.hello.pid, apart_from=subject.sample.thread)
