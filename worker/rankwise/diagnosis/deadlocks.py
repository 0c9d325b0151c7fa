"""The two proofs that ranks will wait for ever. Anything less is at most a stall."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from rankwise.diagnosis import hints
from rankwise.diagnosis.blame import blame
from rankwise.protocol.rank_state import Collective, Group, RankActivity, RankState
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.text import enumerate_as

_Members = dict[int, Group]
_Calls = dict[int, Collective]  # what each rank called as the same collective of a group
_Still = Mapping[int, RankState]
_GONE = (RankActivity.EXITED, RankActivity.LEFT_GROUP)
# These only move bytes, so NCCL does not mind which dtype each rank gives them.
_COPYING = ("broadcast", "all_gather")


def prove_deadlock(still: _Still) -> Verdict | None:
    """`still` has the ranks that make no progress; any other is moving.

    Where a rank's clean-up after an exception caused the deadlock, the verdict is that exception.
    """
    for members in _stuck_groups(still):
        if verdict := _mismatch(members, still) or _desertion(members, still):
            return verdict
    return None


def _stuck_groups(still: _Still) -> Iterator[_Members]:
    """Those in which every member stands still, and some member waits."""
    sizes: dict[str, int] = defaultdict(int)
    groups: dict[tuple[str, str], _Members] = defaultdict(dict)
    for rank, state in sorted(still.items()):
        for key in state.memberships:
            sizes[key] += 1
        for group in state.groups:
            groups[group.key, group.backend][rank] = group
    for (key, _), members in groups.items():
        seen = members.values()
        if all(group.size == sizes[key] for group in seen) and any(group.pending for group in seen):
            yield members


def _mismatch(members: _Members, still: _Still) -> Verdict | None:
    if not all(group.is_comparable for group in members.values()):
        return None
    calls: dict[int, _Calls] = defaultdict(dict)
    for rank, group in members.items():
        for collective in group.collectives:
            if collective.kind:
                calls[collective.sequence][rank] = _located(collective, group, still[rank])
    for _, made in sorted(calls.items()):
        sides = _sides(made, next(iter(members.values())))
        if len(sides) > 1 and any(call.is_pending for call in made.values()):
            return _exception_among(made, still) or _describe_mismatch(made, sides, still)
    return None


def _sides(made: _Calls, group: Group) -> list[list[int]]:
    """The ranks, split by calls that cannot meet each other. The smallest side comes first."""
    # Until the last member has come, there is no telling whether NCCL lets unlike sizes finish.
    compares_sizes = len(made) == group.size and all(call.payload for call in made.values())
    sides: dict[object, list[int]] = defaultdict(list)
    for rank, call in made.items():
        kind = call.kind
        # NCCL's barrier is an all-reduce of one number.
        if group.backend == "nccl" and kind == "barrier":
            kind = "all_reduce" if compares_sizes or len(made) < group.size else kind
        size = call.payload_bytes if kind in _COPYING else call.payload
        sides[kind, size if compares_sizes else None].append(rank)
    return sorted(sides.values(), key=len)


def _describe_mismatch(made: _Calls, sides: list[list[int]], still: _Still) -> Verdict:
    few, *others = sides
    odd, usual = made[few[0]], made[others[-1][0]]
    odd_call, usual_call = (
        f"{call.kind} on {call.payload}" if odd.kind == usual.kind else call.kind
        for call in (odd, usual)
    )
    theirs = f"{enumerate_as('rank', others[-1])} called {usual_call}{_at(usual)}"
    ours = f"called {odd_call} as collective {odd.sequence} of its group"
    if len(few) == 1 < len(others[0]):
        return Verdict(
            Cause.DEADLOCK,
            f"{ours}{'' if odd.location else _at(odd)}, where {theirs}",
            rank=few[0],
            location=odd.location,
            traceback=still[few[0]].stack,
        )
    return Verdict(Cause.DEADLOCK, f"{enumerate_as('rank', few)} {ours}{_at(odd)}, where {theirs}")


def _desertion(members: _Members, still: _Still) -> Verdict | None:
    waiting = {
        rank: _located(group.pending, group, still[rank])
        for rank, group in members.items()
        if group.pending and still[rank].activity not in _GONE
    }
    if not waiting:
        return None
    first = min(waiting, key=lambda rank: waiting[rank].sequence)
    awaited = waiting[first]
    gone = [
        rank
        for rank, group in members.items()
        if still[rank].activity in _GONE and group.last < awaited.sequence
    ]
    # With an exception as well, the numbers may be those of coalesced calls, as DTensor makes.
    has_sends = any(group.has_sends for group in members.values())
    if not has_sends and (exception := _exception_among(gone, still)):
        return exception
    is_comparable = all(group.is_comparable for group in members.values())
    if not (gone and is_comparable and (awaited.kind or members[first].is_connecting)):
        return None
    deserter = still[gone[0]]
    verb = "exited" if deserter.activity == RankActivity.EXITED else "destroyed its process group"
    message = (
        f"{verb} without entering collective {awaited.sequence} of its group, the "
        f"{awaited.kind or 'call'}{_at(awaited)} that {enumerate_as('rank', waiting)} had entered"
    )
    hint = hints.SAME_CALLS
    if len(gone) > 1:
        return Verdict(Cause.DEADLOCK, f"{enumerate_as('rank', gone)} {message}", hint=hint)
    return Verdict(Cause.DEADLOCK, message, rank=gone[0], location=deserter.location, hint=hint)


def _exception_among(ranks: Iterable[int], still: _Still) -> Verdict | None:
    return blame(filter(None, (still[rank].exception for rank in ranks)))


def _located(collective: Collective, group: Group, state: RankState) -> Collective:
    """Where the recorder gave no line, the one at which a Gloo rank waits has to do.

    An NCCL call returns at once, so such a rank waits at some later line.
    """
    if collective.location or group.backend == "nccl":
        return collective
    return replace(collective, location=state.location)


def _at(collective: Collective) -> str:
    if collective.location:
        return f" at {collective.location}"
    return " in backward()" if collective.is_from_backward else ""
