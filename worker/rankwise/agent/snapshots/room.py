"""Decides whether a node's snapshots fit in its memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.protocol.sessions import Size
from rankwise.protocol.snapshots import SLOTS

_MIB = 2**20
# What must stay free beside the snapshots, since the ranks may not have reached their peak yet.
MIN_HEADROOM_BYTES, HEADROOM_SHARE = 128 * _MIB, 0.25
# Snapshots of less than this share of the ranks' memory are not what made a job run out of it.
HARMLESS_SHARE = 0.05


@dataclass(frozen=True)
class MemoryUse:
    """A node's memory in bytes, once its ranks have taken their first step."""

    free: int
    ranks: int
    # Allocated already, as by an earlier attempt, in files where the new snapshots can use it.
    snapshots: int
    standbys: int
    has_run_out: bool  # in an earlier attempt


def needed_bytes(sizes: Sequence[Size], has_peer: bool) -> int:
    """The copy of a peer's part is taken to be as large as this node's own."""
    own = sum(size.own for size in sizes)
    return len(SLOTS) * (own * (2 if has_peer else 1) + max(size.shared for size in sizes))


def shortfall(needed: int, use: MemoryUse) -> int:
    """How many more bytes must be free for the snapshots. The standbys' memory is not counted."""
    if needed <= use.snapshots:
        return 0
    headroom = max(MIN_HEADROOM_BYTES, int(HEADROOM_SHARE * use.ranks))
    return max(needed - use.snapshots + headroom - use.free, 0)


def objection(needed: int, use: MemoryUse, has_checkpoints: bool) -> str | None:
    """Why there can be no snapshots in memory, even if the standbys make way."""
    if use.has_run_out and needed > HARMLESS_SHARE * use.ranks:
        why = "the job has run out of memory before"
    elif (missing := shortfall(needed, use) - use.standbys) > 0:
        why = f"it has {missing // _MIB + 1} MiB too little memory for that"
    else:
        return None
    fallback = (
        "a failure goes back to the last checkpoint, and training pauses while one is written"
        if has_checkpoints
        else "a failure starts over, unless you set spec.checkpoint.path"
    )
    return f"keeps no snapshots: they need {needed // _MIB + 1} MiB, and {why}; so {fallback}"
