"""Where each of a node's ranks is right now, for `rankwise stacks`."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import replace

from rankwise.agent import evidence, sightings
from rankwise.agent.probes import Probes
from rankwise.protocol import channel, samples
from rankwise.protocol.inquiries import Stack, Stacks, grouped
from rankwise.protocol.signs import Sighting, Stance


async def take(probes: Probes, running: Iterable[int]) -> Stacks:
    """A probe that does not answer is not forced to, since a dump can crash a busy process."""
    live = evidence.principals(it for it in probes.subjects if it.is_connected)
    for subject in live.values():
        subject.glimpse = None
    probes.ask(samples.GLIMPSE)
    deadline = time.monotonic() + sightings.SILENT_SECONDS
    while time.monotonic() < deadline and not all(it.glimpse for it in live.values()):
        await asyncio.sleep(0.02)
    seen = {rank: Sighting(rank, Stance.UNSEEN) for rank in running}
    for rank, subject in (evidence.principals(probes.subjects) | live).items():
        glimpse = subject.glimpse if subject.is_connected else None
        if sighting := glimpse or sightings.sight(subject, False, time.monotonic()):
            seen[rank] = replace(sighting, groups=subject.sample.sighting.groups)
    stacks = grouped(
        Stack((rank,), it.apparent_stance, it.location, it.stack) for rank, it in seen.items()
    )
    while len(channel.encode(answer := Stacks(tuple(stacks)))) > channel.MESSAGE_LIMIT:
        stacks.pop()
    return answer
