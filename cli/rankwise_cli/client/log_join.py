"""Joins the volume's copy of a pod's log to the end that the kubelet still has.

The agent stamps a line of the copy just before it writes that line, and the kubelet stamps its own
when it reads it, by the same clock. So a line of the copy that is newer than the kubelet's first is
one that the kubelet has. Of the older ones, it has those that were still on their way to it.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

# The longest that a line is taken to be on its way.
_DELAY = timedelta(seconds=5)

_Stamped = tuple[datetime, bytes]


def time_of(line: bytes) -> datetime | None:
    """None for a line without a timestamp, such as an error message from the kubelet."""
    try:
        time = datetime.fromisoformat(line.partition(b" ")[0].decode())
    except ValueError:
        return None
    return time if time.tzinfo else None


def join(kept: Iterable[bytes], live: Iterable[bytes]) -> Iterator[bytes]:
    """Yields each line once: first those that only the copy has, and then all of the kubelet's."""
    copy, rest = _stamped(kept), _stamped(live)
    if not (first := next(rest, None)):
        yield from (line for _, line in copy)
        return
    start = first[0]
    near: list[_Stamped] = []
    for time, line in copy:
        if time > start + _DELAY:
            break
        if time < start - _DELAY:
            yield line
        else:
            near.append((time, line))
    early = [first]
    for stamped in rest:
        early.append(stamped)
        if stamped[0] > start + _DELAY:
            break
    shared = _were_on_their_way([one for one in near if one[0] >= start], early, start + _DELAY)
    only_kept = []
    for time, line in reversed(near):
        if time < start and shared[_text(line)]:
            shared[_text(line)] -= 1
        elif time < start:
            only_kept.append(line)
    yield from reversed(only_kept)
    yield from (line for _, line in itertools.chain(early, rest))


def _were_on_their_way(
    written: list[_Stamped], read: list[_Stamped], until: datetime
) -> collections.Counter[bytes]:
    """For each text, the most by which the kubelet's count was ever ahead of the agent's."""
    events = [(time, -1, _text(line)) for time, line in written]
    events += [(time, 1, _text(line)) for time, line in read if time <= until]
    lead: collections.Counter[bytes] = collections.Counter()
    most: collections.Counter[bytes] = collections.Counter()
    for _, change, text in sorted(events):
        lead[text] += change
        most[text] = max(most[text], lead[text])
    return most


def _stamped(lines: Iterable[bytes]) -> Iterator[_Stamped]:
    return ((time, line) for line in lines if (time := time_of(line)))


def _text(line: bytes) -> bytes:
    return line.partition(b" ")[2]
