"""Finds the ranks that hold up the rest, by comparing each rank's split of time with its peers'."""

import collections
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median_low

from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.readings import GpuReading, Readings
from rankwise.protocol.timings import MAX_SLOW_RANKS, SlowRank, SlowReason, TimeSplit

SLOW_FACTOR = 1.25  # a rank's usual time, over that of its peers
CLEAR_MARGIN = 1.15  # even its quick steps must take this much longer than their slow ones
STAY_MARGIN = 1.1  # once it is named, it is enough that its usual steps do
# It must cost the job at least this much of each step.
MIN_SECONDS, MIN_SHARE = 0.005, 0.1
# A rank is named once it has taken slow steps for this long, and cleared after as long without.
CONFIRM_SECONDS = 6.0
THROTTLED_SHARE = 0.25  # of the periods of a pod's CPU limit
_SHOWN_CHANGE = 1.15  # a factor is shown anew only once it has changed by this much
_RANKS_PER_SECOND = 2000  # so a large job's ranks are compared less often


@dataclass(frozen=True)
class _Rank:
    """A rank's split, with what is known of its node."""

    split: TimeSplit
    node: int
    gpu: GpuReading
    is_cpu_throttled: bool

    @property
    def own(self) -> float:
        return self.split.work + self.split.loader

    @property
    def throttled(self) -> float:
        """Time without a CPU counts against a rank only if its pod's limit is the cause."""
        return self.split.starved if self.is_cpu_throttled else 0.0

    @property
    def taken_off(self) -> float:
        """The time without a CPU that the rank has left out of `least` and `most`."""
        return 0.0 if self.split.is_on_gpu else self.split.starved

    @property
    def put_back(self) -> float:
        """As much of that as counts against the rank after all."""
        return self.taken_off if self.is_cpu_throttled else 0.0

    def excused(self, peers_starved: float) -> float:
        """How much of its own time may be due only to competing for a CPU."""
        if self.is_cpu_throttled:
            return 0.0
        return max(self.split.starved - (peers_starved if self.split.is_on_gpu else 0), 0)


class _Peers:
    """What is usual among ranks that have the same role. Of two ranks, the quicker one counts."""

    def __init__(self, ranks: list[_Rank]) -> None:
        self.own = median_low(rank.own for rank in ranks)
        self.starved = median_low(rank.split.starved for rank in ranks)
        self.most = median_low(rank.split.most + rank.put_back for rank in ranks)
        known = [rank for rank in ranks if rank.split.median]
        self.median = self.most_median = math.inf
        if 2 * len(known) > len(ranks):
            self.median = median_low(rank.split.median + rank.put_back for rank in known)
            self.most_median = median_low(rank.split.most_median + rank.put_back for rank in known)
        self.loader = median_low(rank.split.loader for rank in ranks)
        self.throttled = median_low(rank.throttled for rank in ranks)
        self.waiting = -median_low(-rank.split.peers for rank in ranks)
        self.is_gpu_throttled = median_low(rank.gpu.is_throttled for rank in ranks)


@dataclass
class _Suspect:
    """A rank that looks slow, or did so a moment ago."""

    node: int
    last_slow_at: float
    timed_steps: int  # in its latest split
    stepped_at: float  # when that was new
    slow_seconds: float = (
        0.0  # in which a long step counts for little, so that naming takes several
    )
    trained_seconds: float = 0.0  # of slow steps, without the pauses between them
    shown: SlowRank | None = None  # once it is named
    speed: float = 1.0


class SlowRanks:
    """One attempt's slow ranks. `ranks` and `speed` change rarely, since each change is a write."""

    def __init__(self, machines: Mapping[int, str | None], procs: int) -> None:
        self.ranks: tuple[SlowRank, ...] = ()
        self.speed: float | None = None
        self._machines, self._procs = machines, procs
        self._suspects: dict[int, _Suspect] = {}
        self._compared_at = -math.inf
        self._period = max(1.0, len(machines) * procs / _RANKS_PER_SECOND)

    def update(self, samples: Mapping[int, ProgressSample], now: float) -> None:
        """`samples` has each node's latest."""
        if now - self._compared_at < self._period:
            return
        self._compared_at = now
        by_role = collections.defaultdict(list)
        for rank in self._ranks_in(samples):
            by_role[rank.split.role].append(rank)
        for ranks in by_role.values():
            peers = _Peers(ranks)
            for rank in ranks:
                suspect = self._suspects.get(rank.split.rank)
                if _is_slow(rank, peers, is_named=bool(suspect and suspect.shown)):
                    self._note_slow(rank, peers, now)
        self._suspects = {
            rank: suspect
            for rank, suspect in self._suspects.items()
            if now - suspect.last_slow_at <= (CONFIRM_SECONDS if suspect.shown else 0)
        }
        named = [suspect for suspect in self._suspects.values() if suspect.shown]
        shown = (suspect.shown for suspect in named if suspect.shown)
        self.ranks = tuple(sorted(shown, key=lambda one: (-one.factor, one.rank))[:MAX_SLOW_RANKS])
        self.speed = min((suspect.speed for suspect in named), default=None)

    def nodes_slow_for(self, seconds: float) -> list[int]:
        """The nodes with a rank that has been slow for so long, the slowest first.

        The rank must just have taken a step, since a job that has stopped stepping gains nothing.
        """
        return [
            suspect.node
            for suspect in sorted(self._suspects.values(), key=lambda suspect: suspect.speed)
            if suspect.shown and suspect.stepped_at == self._compared_at
            if suspect.trained_seconds >= seconds
        ]

    def _ranks_in(self, samples: Mapping[int, ProgressSample]) -> Iterator[_Rank]:
        unknown = GpuReading()
        for node, sample in samples.items():
            readings = sample.readings or Readings()
            is_throttled = readings.cpu_throttled >= THROTTLED_SHARE
            has_gpu_each = len(readings.gpus) == self._procs
            for split in sample.splits:
                gpu = readings.gpus[split.rank % self._procs] if has_gpu_each else unknown
                yield _Rank(split, node, gpu, is_throttled)

    def _note_slow(self, rank: _Rank, peers: _Peers, now: float) -> None:
        split = rank.split
        new = _Suspect(rank.node, now, split.timed_steps, now)
        suspect = self._suspects.setdefault(split.rank, new)
        suspect.last_slow_at = now
        if split.timed_steps != suspect.timed_steps:
            gap, longest = now - suspect.stepped_at, 2 * self._period
            suspect.slow_seconds += min(gap, longest)
            suspect.trained_seconds += min(gap, max(longest, 3 * (rank.own + split.peers)))
            suspect.timed_steps, suspect.stepped_at = split.timed_steps, now
        if suspect.slow_seconds < CONFIRM_SECONDS:
            return
        factor, shown = _factor(rank, peers), suspect.shown
        if shown and 1 / _SHOWN_CHANGE < factor / shown.factor < _SHOWN_CHANGE:
            factor = shown.factor
        else:
            speed = (rank.own / factor + split.peers) / (rank.own + split.peers)
            factor, suspect.speed = round(factor, 1), max(round(speed, 2), 0.01)
        reason = _reason(rank, peers) or (shown.reason if shown else None)
        suspect.shown = SlowRank(split.rank, factor, self._machines.get(rank.node), reason)


def _is_slow(rank: _Rank, peers: _Peers, is_named: bool) -> bool:
    split, excess = rank.split, rank.own - peers.own
    if peers.own <= 0 or excess <= 0:
        return False
    excused = rank.excused(peers.starved)
    correction = rank.taken_off - excused
    if is_named:
        is_still_behind = split.least_median + correction > peers.median and split.median > 0
        return rank.own - excused >= STAY_MARGIN * (peers.own if is_still_behind else peers.most)
    is_slow_in_every_step = split.least + correction >= CLEAR_MARGIN * peers.most
    is_slow_in_the_long_run = (
        split.median > 0
        and split.median + correction >= SLOW_FACTOR * peers.median
        and split.least_median + correction > peers.most_median
    )
    return (
        rank.own >= SLOW_FACTOR * peers.own
        and (is_slow_in_every_step or is_slow_in_the_long_run)
        and excess >= max(MIN_SECONDS, MIN_SHARE * (rank.own + split.peers))
        and peers.waiting >= excess / 2  # or it holds nobody up
    )


def _factor(rank: _Rank, peers: _Peers) -> float:
    """The long run gives the steadier figure, as long as the rank's latest steps are like it."""
    split = rank.split
    steady = (split.median + rank.put_back) / peers.median
    is_current = split.least <= split.median <= split.most
    return steady if is_current and steady >= SLOW_FACTOR else rank.own / peers.own


def _reason(rank: _Rank, peers: _Peers) -> SlowReason | None:
    """What accounts for most of the rank's extra time, or else what its GPU complains of."""
    half = (rank.own - peers.own) / 2
    if rank.throttled - peers.throttled >= half:
        return SlowReason.CPU_THROTTLING
    if rank.split.loader - peers.loader >= half:
        return SlowReason.DATA_LOADER
    if rank.gpu.is_hot:
        return SlowReason.GPU_HEAT
    if rank.gpu.is_throttled and not peers.is_gpu_throttled:
        return SlowReason.GPU_THROTTLING
    return None
