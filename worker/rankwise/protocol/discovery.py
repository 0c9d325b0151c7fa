"""Finds a job's coordinator among the addresses at which it may be."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from rankwise.protocol import channel as wire
from rankwise.protocol.channel import Channel
from rankwise.protocol.messages import Welcome
from rankwise.protocol.voters import Contact

Address = tuple[str, int]
Found = tuple[Channel, Welcome]


async def find(
    addresses: Iterable[Address],
    token: str,
    is_wanted: Callable[[Welcome], bool],
    pause: Callable[[Exception | None], float] | None = None,
    resolve: Callable[[Contact], Address | None] = lambda contact: contact.address,
) -> Found | None:
    """Dials all addresses at once, and returns the first coordinator that is wanted.

    Without `pause`, each is dialled once. With it, the search goes on until it succeeds. It is
    given a dial's error, or None after an unwanted answer, and returns the time until the next.
    `resolve` gives the address of a pod to which the search is redirected, if it is to go there.
    """
    found: list[Found] = []

    async def search(address: Address) -> None:
        while True:
            error = None
            try:
                channel, welcome = await _dial(address, token, resolve)
            except wire.BROKEN as broken:
                error = broken
            else:
                if not found and welcome.is_coordinator and is_wanted(welcome):
                    found.append((channel, welcome))
                    return
                channel.close()
            if found or not pause or is_over:
                return
            await asyncio.sleep(pause(error))

    is_over = False  # before Python 3.12, `wait_for` can swallow a cancellation
    searches = {asyncio.create_task(search(address)) for address in dict.fromkeys(addresses)}
    try:
        while searches and not found:
            done, searches = await asyncio.wait(searches, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
    except BaseException:
        for channel, _ in found:
            channel.close()
        raise
    finally:
        is_over = True
        for task in searches:
            task.cancel()
    return found[0] if found else None


async def redirect(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str, welcome: Welcome
) -> None:
    """Answers a caller where no coordinator runs: it sends `welcome`, and hangs up."""
    channel = Channel(reader, writer)
    with contextlib.closing(channel), contextlib.suppress(*wire.BROKEN, asyncio.CancelledError):
        await asyncio.wait_for(channel.challenge(token, welcome), wire.HANDSHAKE_SECONDS)


async def _dial(
    address: Address, token: str, resolve: Callable[[Contact], Address | None]
) -> Found:
    """A pod without a coordinator says which one it follows, and then that is dialled instead."""
    channel, welcome = await wire.dial(*address, token)
    if welcome.is_coordinator or not (target := welcome.redirect and resolve(welcome.redirect)):
        return channel, welcome
    with contextlib.closing(channel):
        return await wire.dial(*target, token)
