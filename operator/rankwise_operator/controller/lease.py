"""Elects the one replica that may work, with a Kubernetes Lease.

Each replica goes by its own clock alone. The leader counts from before it sent a renewal, and the
others from after they saw it, so the leader's time is always up first.
"""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import aiohttp

from rankwise_operator.api.base import Manifest
from rankwise_operator.api.paths import path
from rankwise_operator.controller.kube import ApiError, Kube

logger = logging.getLogger(__name__)

_API_VERSION = "coordination.k8s.io/v1"
_TROUBLE = (ApiError, aiohttp.ClientError, TimeoutError)


@dataclass(frozen=True)
class Timing:
    # Jobs restart without the operator, so a calm leader is worth more than a quick successor.
    duration: int = 30  # after which another replica takes over
    renew_deadline: float = 20  # after which the leader stops; the rest is for requests under way
    period: float = 2  # between tries


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(
        self, kube: Kube, namespace: str, name: str, holder: str, timing: Timing = Timing()
    ) -> None:
        self._kube, self._holder, self._timing = kube, holder, timing
        self._metadata = {"namespace": namespace, "name": name}
        self._where = path("Lease", namespace, name, _API_VERSION)
        self._seen: Manifest | None = None
        self._seen_at = self._until = -math.inf
        self._complaint = ""

    def check(self) -> None:
        """Also right in a process that was frozen, whose timers have yet to fire."""
        if time.monotonic() >= self._until:
            raise LeaseLost(f"could not renew the Lease {self._metadata['name']}")

    async def acquire(self) -> None:
        while not await self._try():
            await asyncio.sleep(self._timing.period)

    async def keep(self) -> None:
        """Raises LeaseLost in the end."""
        while True:
            await asyncio.sleep(self._timing.period)
            self.check()
            await self._try()

    async def release(self) -> None:
        """So that another replica need not wait. The caller has stopped working."""
        self._until = -math.inf
        with contextlib.suppress(*_TROUBLE):
            async with asyncio.timeout(self._timing.period):
                lease = await self._kube.get(self._where)
                if lease and lease["spec"].pop("holderIdentity", None) == self._holder:
                    await self._kube.replace(self._where, lease)

    async def _try(self) -> bool:
        began = time.monotonic()
        try:
            # Short enough for a second try, on a new connection, within the renew_deadline.
            async with asyncio.timeout(self._timing.renew_deadline / 3):
                has_won = await self._claim()
        except _TROUBLE as error:
            complaint = f"cannot use the Lease: {str(error) or 'timed out'}"
            is_race = isinstance(error, ApiError) and error.status == 409
            if complaint != self._complaint and not is_race:
                logger.warning("%s", complaint)
            self._complaint = complaint
            return False
        self._until, self._complaint = (
            began + self._timing.renew_deadline if has_won else -math.inf,
            "",
        )
        return has_won

    async def _claim(self) -> bool:
        lease = await self._kube.get(self._where)
        spec, now = lease.get("spec", {}) if lease else {}, time.monotonic()
        # If the Lease was deleted, its last holder may not have noticed yet.
        if lease and spec != self._seen:
            self._seen, self._seen_at = spec, now
        holder = (self._seen or {}).get("holderIdentity")
        if holder and holder != self._holder and now < self._seen_at + self._timing.duration:
            return False
        claim = {
            "holderIdentity": self._holder,
            "leaseDurationSeconds": self._timing.duration,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if lease:
            await self._kube.replace(self._where, lease | {"spec": claim})
        else:
            new = {"apiVersion": _API_VERSION, "kind": "Lease", "metadata": self._metadata}
            await self._kube.create(new | {"spec": claim})
        return True
