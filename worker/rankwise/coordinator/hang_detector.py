"""Keeps the states of an attempt's ranks, and asks whether they amount to a standstill."""

import math
from dataclasses import dataclass

from rankwise.diagnosis.deadlocks import prove_deadlock
from rankwise.diagnosis.stalls import find_stall
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.rank_state import STILL_SECONDS, RankActivity, RankState
from rankwise.protocol.verdict import Verdict

STALL_SECONDS = 20.0
USUAL_PAUSES = 3
# Enough for every rank that waits to have read its collectives.
DEADLOCK_SECONDS = STILL_SECONDS + 1.5


@dataclass(frozen=True)
class _Entry:
    node: int
    state: RankState
    since: float


class HangDetector:
    def __init__(self, world_size: int, now: float) -> None:
        self._world_size = world_size
        self._entries: dict[int, _Entry] = {}
        self._handling: set[int] = set()  # ranks that wait while they handle an exception
        self._sample, self._active = ProgressSample(), now

    @property
    def is_urgent(self) -> bool:
        return bool(self._handling)

    def see(self, node: int, state: RankState, now: float) -> None:
        self._handling.discard(state.rank)
        if state.activity == RankActivity.MOVING:
            self._entries.pop(state.rank, None)
        elif 0 <= state.rank < self._world_size:
            self._entries[state.rank] = _Entry(node, state, now - state.still)
            if state.exception:
                self._handling.add(state.rank)

    def forget(self, node: int) -> None:
        self._entries = {rank: it for rank, it in self._entries.items() if it.node != node}
        self._handling &= self._entries.keys()

    def feel(self, sample: ProgressSample, now: float) -> None:
        # A step can be heard of before the states that it outdates are taken back.
        if (sample.step, sample.lines) != (self._sample.step, self._sample.lines):
            self._active = now
        self._sample = sample

    def node_of(self, rank: int) -> int | None:
        return self._entries[rank].node if rank in self._entries else None

    def activity_of(self, rank: int) -> RankActivity:
        entry = self._entries.get(rank)
        return entry.state.apparent_activity if entry else RankActivity.MOVING

    def deadlock(self, now: float) -> Verdict | None:
        """One that an exception has caused is given as soon as it is proved."""
        if self.is_urgent:
            verdict = prove_deadlock(self._still(math.inf))
            if verdict and not verdict.is_standstill:
                return verdict
        return prove_deadlock(self._still(now - DEADLOCK_SECONDS))

    def stall(self, now: float, seconds: float | None = None) -> Verdict | None:
        """One that has lasted `seconds`, or by default long enough to be worth a report."""
        since = now - (seconds or max(STALL_SECONDS, USUAL_PAUSES * self._sample.usual_pause))
        is_idle = self._sample.step is not None and self._active <= since
        return find_stall(self._still(since), self._world_size, is_idle)

    def post_mortem(self) -> Verdict | None:
        """From a survey of all ranks, once the attempt has failed for want of one."""
        everybody = {rank: it.state for rank, it in self._entries.items()}
        return prove_deadlock(everybody) or find_stall(everybody, self._world_size, is_idle=True)

    def has_gone(self, rank: int | None) -> bool:
        entry = None if rank is None else self._entries.get(rank)
        return entry is not None and entry.state.activity in (
            RankActivity.EXITED,
            RankActivity.LEFT_GROUP,
        )

    def has_stuck_gpu(self, rank: int | None) -> bool:
        entry = None if rank is None else self._entries.get(rank)
        return entry is not None and entry.state.is_gpu_stuck

    def _still(self, since: float) -> dict[int, RankState]:
        return {rank: it.state for rank, it in self._entries.items() if it.since <= since}
