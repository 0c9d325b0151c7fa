"""Follows who waits for whom, to the ranks that wait for nobody."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from rankwise.diagnosis import hints
from rankwise.protocol.rank_state import RankActivity, RankState
from rankwise.protocol.verdict import MESSAGE_BYTES, Cause, Verdict
from rankwise.text import clip, enumerate_as

_Still = Mapping[int, RankState]
_IN_A_CALL = (RankActivity.IN_RENDEZVOUS, RankActivity.IN_COLLECTIVE, RankActivity.LOST_PEER)
_GONE = (RankActivity.EXITED, RankActivity.LEFT_GROUP)
_DOING = {
    RankActivity.HOLDS_GIL: "made no progress, with the GIL held",
    RankActivity.STOPPED: "got stopped by a signal",
    RankActivity.IN_BUILD_LOCK: "waited for a build lock",
    RankActivity.LEFT_GROUP: "left the process group",
    RankActivity.EXITED: "exited",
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
    if not _with(still, RankActivity.IN_RENDEZVOUS):  # only that shows that such a rank is behind
        still = {rank: it for rank, it in still.items() if it.activity != RankActivity.UNPROBED}
    waiters = {rank for rank, state in still.items() if _is_waiting(state)}
    free = still.keys() - waiters
    running = {rank for rank in free if still[rank].activity not in _GONE}
    held_up, awaited = _in_collectives(still)
    if stopped := _with(still, RankActivity.STOPPED):
        return _verdict(still, stopped, waiters)
    if held_up:
        roots = awaited & free
        # A rank in a send, or in a call that is not recorded, may be waiting for anybody.
        if not roots and any(_pending(still[rank]) == [] for rank in awaited):
            if len(still) < world_size:
                return None
            roots = running or free
        return _verdict(still, roots, held_up)
    if (meeting := _with(still, RankActivity.IN_RENDEZVOUS)) and (free or len(still) == world_size):
        return _verdict(still, free, meeting)
    if len(still) < world_size or not (waiters or running):
        return None
    if (calling := _with(still, *_IN_A_CALL)) and (free or calling == waiters):
        return _verdict(still, running or free, calling)
    if locked := _with(still, RankActivity.IN_BUILD_LOCK):
        return _verdict(still, locked, waiters)
    return _verdict(still, _odd_ones(still, running), waiters) if is_idle else None


def _in_collectives(still: _Still) -> tuple[set[int], set[int]]:
    """The ranks that wait in a collective with no moving rank to wait for, and whom they await."""
    members: dict[str, set[int]] = defaultdict(set)
    waiters: dict[_Wait, set[int]] = defaultdict(set)
    for rank, state in still.items():
        for key in state.memberships:
            members[key].add(rank)
        for wait in _pending(state):
            waiters[wait].add(rank)
    missing: dict[_Wait, set[int]] = {}
    mute = _with(still, RankActivity.HOLDS_GIL)  # which may not have said that they joined a group
    for wait in waiters:
        known = members[wait.group]
        if len(ranks := known if len(known) >= wait.size else known | mute) >= wait.size:
            missing[wait] = {rank for rank in ranks if not _has_entered(still[rank], wait)}
    # To wait for a moving rank is no stall, and neither is to wait for one that does.
    excused: set[int] = set()
    while hopeful := [it for it in waiters if it not in missing or missing[it] & excused]:
        excused.update(*map(waiters.pop, hopeful))
    return set().union(*waiters.values()), set().union(*(missing[it] for it in waiters))


def _pending(state: RankState) -> list[_Wait]:
    if state.activity in (*_GONE, RankActivity.STOPPED):
        return []
    return [
        _Wait(it.key, it.backend, it.size, it.pending.sequence if it.is_comparable else None)
        for it in state.groups
        if it.pending
    ]


def _has_entered(state: RankState, wait: _Wait) -> bool:
    for group in state.groups:
        if (group.key, group.backend) == (wait.group, wait.backend):
            if wait.sequence is None or not group.is_comparable:
                return group.pending is not None
            return group.last >= wait.sequence
    return False


def _is_waiting(state: RankState) -> bool:
    return state.activity in (*_IN_A_CALL, RankActivity.IN_UNRECORDED_CALL) or bool(_pending(state))


def _with(still: _Still, *activities: RankActivity) -> set[int]:
    return {rank for rank, state in still.items() if state.activity in activities}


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
    doing = _DOING.get(first.activity, "made no progress")
    if waiters and len(_with(still, RankActivity.IN_RENDEZVOUS)) == len(waiters):
        doing = "did not reach init_process_group" if first.activity not in _DOING else doing
    suffix = f", while {waiting}" if waiters else ""
    hint = (
        hints.look_up(first.stack or "").text
        if first.activity == RankActivity.IN_BUILD_LOCK
        else None
    )
    if first.activity in _GONE and not _with(still, RankActivity.IN_RENDEZVOUS):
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
