"""Checks what the watches have delivered against what exists.

kopf does not report what was deleted while a watch was down, and gives no sign of one that is dead.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rankwise_operator.api.base import KIND, Manifest
from rankwise_operator.api.paths import path
from rankwise_operator.controller.kube import Kube
from rankwise_operator.controller.queue import Key
from rankwise_operator.plan.names import JOB_LABEL

logger = logging.getLogger(__name__)

AUDIT_SECONDS = 60.0
# kopf gives up on a silent connection after 70 s, and these leave it time to make a new one.
MAX_AUDITS_BEHIND = 3


class Entry(NamedTuple):
    key: Key
    version: str


Entries = dict[str, Entry]  # by the object's UID


class WatchAudit:
    def __init__(self, wake: Callable[[Key], None]) -> None:
        self.wake = wake
        self.heard: Entries = {}
        self._read: dict[str, str] = {}  # the versions of pods that a pass has had, by UID
        self._behind: dict[tuple[str, Entry | None], int] = {}

    @property
    def is_healthy(self) -> bool:
        return all(audits < MAX_AUDITS_BEHIND for audits in self._behind.values())

    def hear(self, kind: str, metadata: Mapping[str, Any], is_deleted: bool) -> None:
        entry = self.heard[metadata["uid"]] = _entry(kind, metadata)
        if is_deleted:
            del self.heard[metadata["uid"]]
        if self._read.pop(metadata["uid"], None) != entry.version or is_deleted:
            self.wake(entry.key)

    def note_read(self, pods: Iterable[Manifest]) -> None:
        """A watch that is behind the passes, as after a start, need not cause them again."""
        self._read |= {it["metadata"]["uid"]: it["metadata"]["resourceVersion"] for it in pods}

    def audit(self, before: Entries, listed: Entries) -> None:
        """`before` is what had been heard when the list began."""
        missed = {
            uid: entry
            for uid, entry in (before | listed).items()
            if self.heard.get(uid) == before.get(uid) != listed.get(uid)
        }
        self._read.clear()
        lags = [(uid, before.get(uid)) for uid in missed if uid in listed]
        self._behind = {lag: self._behind.get(lag, 0) + 1 for lag in lags}
        for uid, entry in missed.items():
            if uid not in listed:
                del self.heard[uid]
            self.wake(entry.key)

    async def keep_auditing(self, kube: Kube, namespaces: Sequence[str]) -> None:
        while True:
            await asyncio.sleep(AUDIT_SECONDS)
            try:
                self.audit(dict(self.heard), await list_watched(kube, namespaces))
            except Exception as error:
                logger.warning("cannot check the watches: %r", error)


async def list_watched(kube: Kube, namespaces: Sequence[str]) -> Entries:
    """What exists. No later pass misses one of these pods, or sees it as it was before."""
    entries = {}
    for namespace in namespaces or [""]:
        for kind, selector in ((KIND, ""), ("Pod", JOB_LABEL)):
            async for metadata in kube.metadata(path(kind, namespace), labelSelector=selector):
                entries[metadata["uid"]] = _entry(kind, metadata)
                if kind == "Pod":
                    kube.note_pod(metadata)
    return entries


def _entry(kind: str, metadata: Mapping[str, Any]) -> Entry:
    name = metadata["name"] if kind == KIND else metadata["labels"][JOB_LABEL]
    return Entry(Key(metadata["namespace"], name), metadata["resourceVersion"])
