"""Follows who waits for whom, to the ranks that wait for nobody."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from rankwise.diagnosis import hints
from rankwise.protocol.signs import Sighting, Stance
from rankwise.protocol.verdict import MESSAGE_BYTES, Cause, Verdict
from rankwise.text import clip, enumerate_as

_Still = Mapping[int, Sighting]
_IN_A_CALL = (Stance.MEETING, Stance.CALLING, Stance.GAVE_UP)
_GONE = (Stance.EXITED, Stance.LEFT)
_DOING = {
    Stance.HOLDS_GIL: "made no progress, with the GIL held",
    Stance.STOPPED: "got stopped by a signal",
    Stance.LOCKED: "waited for a build lock",
    Stance.LEFT: "left the process group",
    Stance.EXITED: "exited",
}


@dataclass(frozen=True)
class _Wait:
    group: str
    backend: str
    size: int
    sequence: int | None  # None if it cannot be compared


def find_stall(still: _Still, world_size: int, is_idle: bool) -> Verdict | None:
    """`still` has the ranks that make no progress; any other is moving.

    `is_idle` says that the job used to take steps and now writes nothing either. Without that, a
    job that merely shows no signs is not stalled: somebody has to be held up.
    """
    if not _with(still, Stance.MEETING):  # only that shows that such a rank is behind
        still = {rank: it for rank, it in still.items() if it.stance != Stance.UNSEEN}
    waiters = {rank for rank, sighting in still.items() if _is_waiting(sighting)}
    free = still.keys() - waiters
    running = {rank for rank in free if still[rank].stance not in _GONE}
    held_up, awaited = _in_collectives(still)
    if stopped := _with(still, Stance.STOPPED):
        return _verdict(still, stopped, waiters)
    if held_up:
        roots = awaited & free
        # A rank in a send, or in a call that is not recorded, may be waiting for anybody.
        if not roots and any(_pending(still[rank]) == [] for rank in awaited):
            if len(still) < world_size:
                return None
            roots = running or free
        return _verdict(still, roots, held_up)
    if (meeting := _with(still, Stance.MEETING)) and (free or len(still) == world_size):
        return _verdict(still, free, meeting)
    if len(still) < world_size or not (waiters or running):
        return None
    if (calling := _with(still, *_IN_A_CALL)) and (free or calling == waiters):
        return _verdict(still, running or free, calling)
    if locked := _with(still, Stance.LOCKED):
        return _verdict(still, locked, waiters)
    return _verdict(still, _odd_ones(still, running), waiters) if is_idle else None


def _in_collectives(still: _Still) -> tuple[set[int], set[int]]:
    """The ranks that wait in a collective with no moving rank to wait for, and whom they await."""
    members: dict[str, set[int]] = defaultdict(set)
    waiters: dict[_Wait, set[int]] = defaultdict(set)
    for rank, sighting in still.items():
        for key in sighting.memberships:
            members[key].add(rank)
        for wait in _pending(sighting):
            waiters[wait].add(rank)
    missing: dict[_Wait, set[int]] = {}
    mute = _with(still, Stance.HOLDS_GIL)  # which may not have said that they joined a group
    for wait in waiters:
        known = members[wait.group]
        if len(ranks := known if len(known) >= wait.size else known | mute) >= wait.size:
            missing[wait] = {rank for rank in ranks if not _has_entered(still[rank], wait)}
    # To wait for a moving rank is no stall, and neither is to wait for one that does.
    excused: set[int] = set()
    while hopeful := [it for it in waiters if it not in missing or missing[it] & excused]:
        excused.update(*map(waiters.pop, hopeful))
    return set().union(*waiters.values()), set().union(*(missing[it] for it in waiters))


def _pending(sighting: Sighting) -> list[_Wait]:
    if sighting.stance in (*_GONE, Stance.STOPPED):
        return []
    return [
        _Wait(it.key, it.backend, it.size, it.pending.sequence if it.is_comparable else None)
        for it in sighting.groups
        if it.pending
    ]


def _has_entered(sighting: Sighting, wait: _Wait) -> bool:
    for group in sighting.groups:
        if (group.key, group.backend) == (wait.group, wait.backend):
            if wait.sequence is None or not group.is_comparable:
                return group.pending is not None
            return group.last >= wait.sequence
    return False


def _is_waiting(sighting: Sighting) -> bool:
    return sighting.stance in (*_IN_A_CALL, Stance.EXCHANGING) or bool(_pending(sighting))


def _with(still: _Still, *stances: Stance) -> set[int]:
    return {rank for rank, sighting in still.items() if sighting.stance in stances}


def _odd_ones(still: _Still, ranks: set[int]) -> set[int]:
    """The one rank that is somewhere else than all the others, or else all."""
    places = Counter(still[rank].location for rank in ranks)
    if len(ranks) > 2 and sorted(places.values()) == [1, len(ranks) - 1]:
        return {rank for rank in ranks if places[still[rank].location] == 1}
    return ranks


def _verdict(still: _Still, roots: Collection[int], waiters: Collection[int]) -> Verdict:
    roots = roots or _odd_waiter(still, waiters)
    waiters = set(waiters) - set(roots)
    waiting = f"{enumerate_as('rank', waiters)} waited{_place(still, waiters)}"
    if not roots:
        return Verdict(Cause.HANG, f"{waiting}, with no other rank to wait for")
    first = still[min(roots)]
    doing = _DOING.get(first.stance, "made no progress")
    if waiters and len(_with(still, Stance.MEETING)) == len(waiters):
        doing = "did not reach init_process_group" if first.stance not in _DOING else doing
    suffix = f", while {waiting}" if waiters else ""
    hint = hints.look_up(first.stack or "").text if first.stance == Stance.LOCKED else None
    if first.stance in _GONE and not _with(still, Stance.MEETING):
        hint = hints.SAME_CALLS
    if len(roots) == 1 and first.is_gpu_stuck:
        doing, hint = "got no answer from its GPU", hints.STUCK_GPU
    elif len(roots) == 1 and (error := first.exception):
        doing = f"blocked in its clean-up after {clip(error.message, MESSAGE_BYTES // 2)}"
        first, hint = replace(first, location=error.location, stack=error.traceback), error.hint
    if len(roots) > 1:
        message = f"{enumerate_as('rank', roots)} {doing}{_place(still, roots)}{suffix}"
        return Verdict(Cause.HANG, message, hint=hint, traceback=first.stack)
    return Verdict(
        Cause.HANG,
        doing + suffix,
        rank=first.rank,
        location=first.location,
        hint=hint,
        traceback=first.stack,
    )


def _odd_waiter(still: _Still, waiters: Collection[int]) -> list[int]:
    """Among ranks that all wait for each other, the only one with a reason of its own, if any."""
    stuck = [rank for rank in waiters if still[rank].is_gpu_stuck]
    failed = [rank for rank in waiters if still[rank].exception]
    return next((ranks for ranks in (stuck, failed) if len(ranks) == 1), [])


def _place(still: _Still, ranks: Collection[int]) -> str:
    places = {still[rank].location for rank in ranks}
    return f" at {places.pop()}" if len(places) == 1 and None not in places else ""
