"""Runs one pass at a time for each job, and never lets one job hold up another."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

logger = logging.getLogger(__name__)

# Wake-ups come in bursts, one for each pod. This gap makes one pass out of many.
MIN_GAP_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 30.0


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class WorkQueue:
    """`work` returns the seconds until it wants to run again, which may be infinite."""

    def __init__(self, work: Callable[[Key], Awaitable[float]]) -> None:
        self._work = work
        self._woken: dict[Key, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def wake(self, key: Key) -> None:
        if key not in self._woken:
            self._woken[key] = asyncio.Event()
            task = asyncio.create_task(self._serve(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._woken[key].set()

    async def _serve(self, key: Key) -> None:
        woken, backoff = self._woken[key], MIN_GAP_SECONDS
        while True:
            woken.clear()
            began = time.monotonic()
            try:
                delay, backoff = await self._work(key), MIN_GAP_SECONDS
            except Exception as error:
                backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
                logger.warning("%s: trying again in %.1f s after %r", key, backoff, error)
                logger.debug("%s: the traceback", key, exc_info=True)
                await asyncio.sleep(backoff)
                continue
            # A large job's passes are slow, and get at most half of the time.
            gap = min(max(MIN_GAP_SECONDS, time.monotonic() - began), 1.0)
            await asyncio.sleep(gap)
            if delay == math.inf and not woken.is_set():
                del self._woken[key]
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if delay == math.inf else delay - gap):
                    await woken.wait()
