"""Which of an attempt's failures came first. What they say decides, and no clock."""

import re
from collections.abc import Iterable
from dataclasses import replace

from rankwise.diagnosis.exits import LAST_OUTPUT
from rankwise.protocol.verdict import MESSAGE_BYTES, Cause, SecondaryFailure, Verdict
from rankwise.text import enumerate_as, one_line


def blame(evidence: Iterable[Verdict]) -> Verdict | None:
    """The verdict that best explains the others. Among equals, the first that was heard wins."""
    evidence = list(evidence)
    first = min(evidence, key=distance_from_cause, default=None)
    if first is None or first.rank is None:
        return first
    alike = [it for it in evidence if it.rank is not None and _likeness(it) == _likeness(first)]
    ranks = {rank for it in alike for rank in it.alike or [it.rank] if rank is not None}
    if any(it.node_index != first.node_index for it in alike):
        first = replace(first, node_index=None, node_name=None)
    return replace(first, alike=tuple(sorted(ranks)))


def finalize(verdict: Verdict, world_size: int) -> Verdict:
    """The final form, which names a rank only if the evidence singles one out."""
    ranks, message = verdict.alike or (), verdict.message
    if len(ranks) > 1:
        who = f"all {world_size} ranks" if len(ranks) == world_size else enumerate_as("rank", ranks)
        verdict, message = replace(verdict, rank=None), f"{who} failed alike: {message}"
    elif verdict.secondary and ranks and world_size > 1:
        verdict, message = replace(verdict, rank=None), f"rank {ranks[0]} lost a peer: {message}"
    return replace(verdict, message=one_line(message, MESSAGE_BYTES), secondary=None, alike=None)


def distance_from_cause(verdict: Verdict) -> tuple[bool, ...]:
    return (
        verdict.cause != Cause.SETUP,
        not verdict.took_the_node,  # which makes healthy ranks fail, never the other way round
        verdict.secondary == SecondaryFailure.LOST_PEER,  # perhaps a peer that had timed out
        verdict.secondary == SecondaryFailure.TIMED_OUT,
        verdict.is_standstill,
    )


def _likeness(verdict: Verdict) -> tuple[object, ...]:
    """Numbers are left out, since they tend to be ranks, sizes and addresses."""
    words = re.sub(r"0x\w+|[\d.]+", "", verdict.message.partition(LAST_OUTPUT)[0])
    return verdict.cause, verdict.exit_code, verdict.location, words[: MESSAGE_BYTES // 2]
