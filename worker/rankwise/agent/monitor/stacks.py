"""Where each of a node's ranks is right now, for `rankwise stacks`."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import replace

from rankwise.agent.monitor import exits, rank_state
from rankwise.agent.monitor.probe_server import ProbeServer
from rankwise.protocol import channel, samples
from rankwise.protocol.queries import Stack, Stacks, grouped
from rankwise.protocol.rank_state import RankActivity, RankState


async def take(probes: ProbeServer, running: Iterable[int]) -> Stacks:
    """Asks each probe for its stack, and groups the ranks that are in the same place.

    A probe that does not answer gets no faulthandler dump, since that can crash a busy process.
    """
    live = exits.main_processes(probed for probed in probes.probed_ranks if probed.is_connected)
    for probed in live.values():
        probed.live_stack = None
    probes.ask(samples.LIVE_STACK)
    deadline = time.monotonic() + rank_state.SILENT_SECONDS
    while time.monotonic() < deadline and not all(probed.live_stack for probed in live.values()):
        await asyncio.sleep(0.02)
    states = {rank: RankState(rank, RankActivity.UNPROBED) for rank in running}
    for rank, probed in (exits.main_processes(probes.probed_ranks) | live).items():
        live_stack = probed.live_stack if probed.is_connected else None
        if state := live_stack or rank_state.state_of(probed, False, time.monotonic()):
            states[rank] = replace(state, groups=probed.sample.state.groups)
    stacks = grouped(
        Stack((rank,), state.apparent_activity, state.location, state.stack)
        for rank, state in states.items()
    )
    while len(channel.encode(answer := Stacks(tuple(stacks)))) > channel.MESSAGE_LIMIT:
        stacks.pop()
    return answer
