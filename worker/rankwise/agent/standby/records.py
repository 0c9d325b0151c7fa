"""The import records from which a pod's standbys load: its own ranks', or else another pod's."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from rankwise.agent import tasks
from rankwise.agent.process.ranks import Launch
from rankwise.agent.standby import sharing, sources
from rankwise.protocol.standby import ImportRecord, SharedImports
from rankwise.startup import FILES


class ImportRecords:
    """Keeps a record for each local rank. The pool owns it, and calls `update` all the time.

    It also keeps the text of the files that a record was made with, so that a standby can judge an
    edit. Those files may be on a slow volume, so they are read in a thread, as for packing.
    """

    def __init__(self, on_adopted: Callable[[str | None], None]) -> None:
        """`on_adopted` is called once an offer has been dealt with, and why if it was of no use."""
        self.by_local_rank: dict[int | None, ImportRecord] = {}
        self.are_own = False
        self._sources: dict[int | None, dict[str, str]] = {}  # of those records, once read
        self._on_adopted = on_adopted
        self._shared: SharedImports | None = None
        self._is_wanted = self._is_shared_stale = self._are_complete = False
        self._offer: SharedImports | None = None
        self._last_adopted: SharedImports | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def expects_more(self) -> bool:
        """Whether it is still waiting for another pod's records, or unpacking them."""
        return not self.are_own and (not self._offer or self._offer != self._last_adopted)

    @property
    def have_sources(self) -> bool:
        return self._sources.keys() >= self.by_local_rank.keys()

    def sources(self, local_rank: int | None) -> dict[str, str]:
        return self._sources.get(local_rank, {})

    def forget(self, local_rank: int | None, record: ImportRecord | None) -> None:
        """Drops a record that no longer fits the script, unless it has been replaced already."""
        if record and self.by_local_rank.get(local_rank) is record:
            del self.by_local_rank[local_rank]
            self._sources.pop(local_rank, None)
            self._are_complete = False

    def add_own(self, records: Mapping[int | None, ImportRecord], are_all: bool) -> None:
        """Takes the running ranks' records. `are_all` says that no rank's is missing."""
        is_new = any(self.by_local_rank.get(rank) != record for rank, record in records.items())
        for rank, record in records.items():
            if self.by_local_rank.get(rank) is not record:
                self._sources.pop(rank, None)
        self.by_local_rank |= records
        self.are_own |= bool(records)
        self._is_shared_stale |= is_new
        self._are_complete = are_all

    def share(self) -> SharedImports | None:
        """The pod's own records. They are packed only once somebody has asked for them."""
        self._is_wanted = True
        return self._shared

    def offer(self, shared: SharedImports) -> None:
        self._offer = shared

    def update(self, launches: Sequence[Launch]) -> None:
        """Starts reading the sources, packing or unpacking, if one of those is due."""
        if not launches or (self._task and not self._task.done()):
            return
        folder = launches[0].env.get(FILES)
        if not self.have_sources:
            self._task = tasks.start(self._read_sources())
        elif self._is_wanted and self._is_shared_stale and self._are_complete:
            self._task = tasks.start(self._pack(folder))
        elif self._offer and self.expects_more:
            local_ranks = [launch.local_rank for launch in launches]
            self._task = tasks.start(self._unpack(self._offer, local_ranks, folder))

    async def _read_sources(self) -> None:
        records = dict(self.by_local_rank)
        texts = await tasks.in_daemon_thread(lambda: sources.read(records))
        for rank, record in records.items():
            if self.by_local_rank.get(rank) is record:
                self._sources[rank] = texts[rank]

    async def _pack(self, folder: str | None) -> None:
        self._is_shared_stale = False
        records = [self.by_local_rank[rank] for rank in sorted(self.by_local_rank, key=_number)]
        self._shared = await tasks.in_daemon_thread(lambda: sharing.pack(records, folder))

    async def _unpack(
        self, offer: SharedImports, local_ranks: list[int | None], folder: str | None
    ) -> None:
        try:
            records = await tasks.in_daemon_thread(
                lambda: sharing.unpack(offer, local_ranks, folder)
            )
            problem = None
        except ValueError as error:
            records, problem = {}, str(error)
        texts = await tasks.in_daemon_thread(lambda: sources.read(records))
        self._last_adopted = offer
        if not self.are_own and (problem or _differ(records, self.by_local_rank)):
            self.by_local_rank |= records
            self._sources |= texts
            self._on_adopted(problem)


def _differ(new: Mapping[int | None, ImportRecord], old: Mapping[int | None, ImportRecord]) -> bool:
    """Whether standbys must load again. Each attempt's records differ, if only in their size."""

    def essence(records: Mapping[int | None, ImportRecord]) -> dict[int | None, object]:
        return {rank: (one.imports, one.source_mtimes) for rank, one in records.items()}

    return essence(new) != essence(old)


def _number(local_rank: int | None) -> int:
    return local_rank or 0
