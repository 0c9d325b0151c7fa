"""Keeps the sightings of an attempt's ranks, and asks whether they amount to a standstill."""

import math
from dataclasses import dataclass

from rankwise.diagnosis.deadlocks import prove_deadlock
from rankwise.diagnosis.stalls import find_stall
from rankwise.protocol.signs import STILL_SECONDS, Pulse, Sighting, Stance
from rankwise.protocol.verdict import Verdict

STALL_SECONDS = 20.0
USUAL_PAUSES = 3
# Enough for every rank that waits to have read its collectives.
DEADLOCK_SECONDS = STILL_SECONDS + 1.5


@dataclass(frozen=True)
class _Entry:
    node: int
    sighting: Sighting
    since: float


class Vigil:
    def __init__(self, world_size: int, now: float) -> None:
        self._world_size = world_size
        self._entries: dict[int, _Entry] = {}
        self._handling: set[int] = set()  # ranks that wait while they handle an exception
        self._pulse, self._active = Pulse(), now

    @property
    def is_urgent(self) -> bool:
        return bool(self._handling)

    def see(self, node: int, sighting: Sighting, now: float) -> None:
        self._handling.discard(sighting.rank)
        if sighting.stance == Stance.MOVING:
            self._entries.pop(sighting.rank, None)
        elif 0 <= sighting.rank < self._world_size:
            self._entries[sighting.rank] = _Entry(node, sighting, now - sighting.still)
            if sighting.exception:
                self._handling.add(sighting.rank)

    def forget(self, node: int) -> None:
        self._entries = {rank: it for rank, it in self._entries.items() if it.node != node}
        self._handling &= self._entries.keys()

    def feel(self, pulse: Pulse, now: float) -> None:
        # A step can be heard of before the sightings that it outdates are taken back.
        if (pulse.step, pulse.lines) != (self._pulse.step, self._pulse.lines):
            self._active = now
        self._pulse = pulse

    def node_of(self, rank: int) -> int | None:
        return self._entries[rank].node if rank in self._entries else None

    def stance_of(self, rank: int) -> Stance:
        entry = self._entries.get(rank)
        return entry.sighting.apparent_stance if entry else Stance.MOVING

    def deadlock(self, now: float) -> Verdict | None:
        """One that an exception has caused is given as soon as it is proved."""
        if self.is_urgent:
            verdict = prove_deadlock(self._still(math.inf))
            if verdict and not verdict.is_standstill:
                return verdict
        return prove_deadlock(self._still(now - DEADLOCK_SECONDS))

    def stall(self, now: float, seconds: float | None = None) -> Verdict | None:
        """One that has lasted `seconds`, or by default long enough to be worth a report."""
        since = now - (seconds or max(STALL_SECONDS, USUAL_PAUSES * self._pulse.usual_pause))
        is_idle = self._pulse.step is not None and self._active <= since
        return find_stall(self._still(since), self._world_size, is_idle)

    def post_mortem(self) -> Verdict | None:
        """From a survey of all ranks, once the attempt has failed for want of one."""
        everybody = {rank: it.sighting for rank, it in self._entries.items()}
        return prove_deadlock(everybody) or find_stall(everybody, self._world_size, is_idle=True)

    def has_gone(self, rank: int | None) -> bool:
        entry = None if rank is None else self._entries.get(rank)
        return entry is not None and entry.sighting.stance in (Stance.EXITED, Stance.LEFT)

    def has_stuck_gpu(self, rank: int | None) -> bool:
        entry = None if rank is None else self._entries.get(rank)
        return entry is not None and entry.sighting.is_gpu_stuck

    def _still(self, since: float) -> dict[int, Sighting]:
        return {rank: it.sighting for rank, it in self._entries.items() if it.since <= since}
