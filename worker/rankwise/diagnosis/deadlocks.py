"""The two proofs that ranks will wait for ever. Anything less is at most a stall."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from rankwise.diagnosis import hints
from rankwise.protocol.signs import Collective, Group, Sighting, Stance
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.text import enumerate_as

_Members = dict[int, Group]


def prove_deadlock(still: Mapping[int, Sighting]) -> Verdict | None:
    """`still` has the ranks that make no progress; any other is moving."""
    for members in _stuck_groups(still):
        if verdict := _mismatch(members, still) or _desertion(members, still):
            return verdict
    return None


def _stuck_groups(still: Mapping[int, Sighting]) -> Iterator[_Members]:
    sizes: dict[str, int] = defaultdict(int)
    groups: dict[tuple[str, str], _Members] = defaultdict(dict)
    for rank, sighting in sorted(still.items()):
        for key in sighting.memberships:
            sizes[key] += 1
        for group in sighting.groups:
            groups[group.key, group.backend][rank] = group
    for (key, _), members in groups.items():
        seen = members.values()
        is_sure = all(it.is_comparable and it.size == sizes[key] for it in seen)
        if is_sure and any(it.pending for it in seen):
            yield members


def _mismatch(members: _Members, still: Mapping[int, Sighting]) -> Verdict | None:
    calls: dict[int, dict[int, Collective]] = defaultdict(dict)
    for rank, group in members.items():
        for collective in group.collectives:
            if collective.kind:
                calls[collective.sequence][rank] = _located(collective, still[rank])
    for sequence, made in sorted(calls.items()):
        by_kind: dict[str | None, list[int]] = defaultdict(list)
        for rank, collective in made.items():
            by_kind[collective.kind].append(rank)
        if len(by_kind) < 2 or not any(it.is_pending for it in made.values()):
            continue
        # NCCL's barrier is an all-reduce, so the two may meet once the last member has come.
        group = next(iter(members.values()))
        may_meet = group.backend == "nccl" and by_kind.keys() == {"barrier", "all_reduce"}
        if may_meet and len(made) < group.size:
            continue
        few, *others = sorted(by_kind.values(), key=len)
        odd, usual = made[few[0]], made[others[-1][0]]
        theirs = f"{enumerate_as('rank', others[-1])} called {usual.kind}{_at(usual)}"
        ours = f"called {odd.kind} as collective {sequence} of its group"
        if len(few) == 1 < len(others[0]):
            sighting = still[few[0]]
            return Verdict(
                Cause.DEADLOCK,
                f"{ours}, where {theirs}",
                rank=sighting.rank,
                location=odd.location,
                traceback=sighting.stack,
            )
        message = f"{enumerate_as('rank', few)} {ours}{_at(odd)}, where {theirs}"
        return Verdict(Cause.DEADLOCK, message)
    return None


def _desertion(members: _Members, still: Mapping[int, Sighting]) -> Verdict | None:
    waits = {rank: group.pending for rank, group in members.items()}
    waiting = {
        rank: _located(it, still[rank])
        for rank, it in waits.items()
        if it and still[rank].stance not in _GONE
    }
    if not waiting:
        return None
    awaited = min(waiting.values(), key=lambda it: it.sequence)
    gone = [
        still[rank]
        for rank, group in members.items()
        if still[rank].stance in _GONE and group.last < awaited.sequence
    ]
    if not gone or not awaited.kind:
        return None
    verb = "exited" if gone[0].stance == Stance.EXITED else "destroyed its process group"
    message = (
        f"{verb} without entering collective {awaited.sequence} of its group, the {awaited.kind}"
        f"{_at(awaited)} that {enumerate_as('rank', waiting)} had entered"
    )
    hint = hints.SAME_CALLS
    if len(gone) > 1:
        who = enumerate_as("rank", [it.rank for it in gone])
        return Verdict(Cause.DEADLOCK, f"{who} {message}", hint=hint)
    return Verdict(Cause.DEADLOCK, message, rank=gone[0].rank, location=gone[0].location, hint=hint)


_GONE = (Stance.EXITED, Stance.LEFT)


def _located(collective: Collective, sighting: Sighting) -> Collective:
    """Where the recorder gave no line, the one at which the rank waits has to do."""
    return replace(collective, location=collective.location or sighting.location)


def _at(collective: Collective) -> str:
    return f" at {collective.location}" if collective.location else ""
