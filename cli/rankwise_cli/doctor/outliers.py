"""Picks out what is slow from speeds alone, by comparing each thing with others of its kind."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

Pair = tuple[int, ...]


@dataclass(frozen=True)
class Outlier:
    """Members of a job that are slower than the rest, with their speed and the usual one."""

    members: tuple[int, ...]
    speed: float
    usual: float

    @property
    def share(self) -> str:
        return f"{self.speed / self.usual:.0%}"


def slow_members(
    speeds: Mapping[int, float], kinds: Mapping[int, Hashable], threshold: float
) -> Iterator[Outlier]:
    """Those below `threshold` times the median of their kind.

    Of two middle values the higher counts, because hardware fails by getting slower.
    """
    by_kind: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for member, speed in sorted(speeds.items()):
        by_kind[kinds[member]][member] = speed
    for alike in by_kind.values():
        usual = statistics.median_high(alike.values())
        for member, speed in alike.items():
            if speed < threshold * usual:
                yield Outlier((member,), speed, usual)


def slow_in_every_pair(
    speeds: Mapping[Pair, float], kinds: Mapping[int, Hashable], threshold: float
) -> list[Outlier]:
    """The members that were slow with each of two or more partners.

    A pair is slow below `threshold` times the median of the like pairs that lack the member.
    """
    by_kind = _by_kind(speeds, kinds)
    pairs_of: dict[int, list[Pair]] = defaultdict(list)
    for pair in speeds:
        for member in pair:
            pairs_of[member].append(pair)
    suspects = {}
    for member, pairs in sorted(pairs_of.items()):
        compared = []
        for pair in pairs:
            alike = by_kind[_kind(pair, kinds)]
            if others := [speed for other, speed in alike.items() if member not in other]:
                compared.append((speeds[pair], statistics.median_high(others)))
        if len(compared) >= 2 and all(speed < threshold * usual for speed, usual in compared):
            suspects[member] = Outlier((member,), *max(compared))
    # A sound member looks slow too if it happened to meet only slow partners.
    return [
        outlier
        for member, outlier in suspects.items()
        if any(partner not in suspects for pair in pairs_of[member] for partner in pair)
    ]


def slow_pairs(
    speeds: Mapping[Pair, float], kinds: Mapping[int, Hashable], threshold: float
) -> Iterator[Outlier]:
    """The pairs below `threshold` times what a typical member of like pairs reaches at best."""
    for alike in _by_kind(speeds, kinds).values():
        best: dict[int, float] = defaultdict(float)
        for pair, speed in alike.items():
            for member in pair:
                best[member] = max(best[member], speed)
        usual = statistics.median_high(best.values())
        for pair, speed in alike.items():
            if speed < threshold * usual:
                yield Outlier(pair, speed, usual)


def _kind(pair: Pair, kinds: Mapping[int, Hashable]) -> Hashable:
    return frozenset(kinds[member] for member in pair)


def _by_kind(
    speeds: Mapping[Pair, float], kinds: Mapping[int, Hashable]
) -> dict[Hashable, dict[Pair, float]]:
    grouped: dict[Hashable, dict[Pair, float]] = defaultdict(dict)
    for pair, speed in speeds.items():
        grouped[_kind(pair, kinds)][pair] = speed
    return grouped
