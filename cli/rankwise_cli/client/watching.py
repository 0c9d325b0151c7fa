"""Syncs a job whenever a file in its folder is saved."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rankwise_cli.client import shipment
from rankwise_cli.client.code import list_files, pack
from rankwise_cli.client.revisions import Revised
from rankwise_cli.errors import ClusterError, InputError

if TYPE_CHECKING:
    from rankwise_cli.client.jobs import Client

# The folder is polled, so that exactly the files count that would be shipped, on any file system.
POLL_SECONDS = 0.1
# How often to see whether the job has ended, and to try again after trouble with the cluster.
CHECK_SECONDS = 3.0
# How long to wait for a revision to start before looking for the next save.
START_SECONDS = 10.0
# How long to wait for a save of several files to finish.
SETTLE_SECONDS = 1.0
# A file that changes this soon after so many syncs in a row is taken for a program's output.
ECHO_SECONDS, MAX_ECHOES = 2.0, 2
# These start no sync: what editors write beside a file, and logs.
_UNWATCHED = (
    *("*.sw[a-p]", "*~", ".#*", "\\#*#", "4913", "*___jb_*___", ".ipynb_checkpoints/"),
    *("*.log", "*.out"),
)


class Saves:
    """Tells the saves in a folder from the writes of a program, such as the job's own log."""

    def __init__(self, folder: Path, include: Sequence[str], exclude: Sequence[str]) -> None:
        self._folder, self._include, self._exclude = folder, include, [*_UNWATCHED, *exclude]
        self._seen = self._versions()
        self._echoes: collections.Counter[str] = collections.Counter()
        self._synced_at = -math.inf
        self._outputs: set[str] = set()

    def changed(self) -> tuple[set[str], set[str]]:
        """The files that were saved since the last call, and those that are no longer watched."""
        is_echo = time.monotonic() - self._synced_at < ECHO_SECONDS
        before, deadline = self._seen, time.monotonic() + SETTLE_SECONDS
        while self._differing(self._seen, latest := self._versions()):
            self._seen = latest
            if time.monotonic() >= deadline:
                break
            time.sleep(POLL_SECONDS)
        names = self._differing(before, self._seen)
        if names or not is_echo:
            echoes = {name: self._echoes[name] + 1 for name in names if self._may_be_output(name)}
            self._echoes = collections.Counter(echoes if is_echo else {})
        outputs = {name for name in names if self._echoes[name] >= MAX_ECHOES}
        self._outputs |= outputs
        return names - outputs, outputs

    def note_sync(self) -> None:
        self._synced_at = time.monotonic()

    def _may_be_output(self, name: str) -> bool:
        """A file that last changed well before the end of a slow sync was saved by the user."""
        age = time.time() - self._seen.get(name, math.inf) / 1e9
        return not name.endswith(".py") and age < ECHO_SECONDS + SETTLE_SECONDS

    def _differing(self, old: Mapping[str, int], new: Mapping[str, int]) -> set[str]:
        return {name for name, _ in old.items() ^ new.items()} - self._outputs

    def _versions(self) -> dict[str, int]:
        versions = {}
        for name in list_files(self._folder, self._include, self._exclude).files:
            with contextlib.suppress(OSError):  # it has gone in the middle of a save
                versions[name] = (self._folder / name).lstat().st_ctime_ns
        return versions


def sync_on_save(
    client: "Client",
    name: str,
    folder: str | Path,
    include: Sequence[str],
    exclude: Sequence[str],
    on_note: Callable[[str], None],
) -> Iterator[Revised]:
    job, checked_at = client.status(name), time.monotonic()
    uid, shipped = job.metadata.uid, shipment.recorded(job).digest
    saves, is_due, problem = Saves(Path(folder), include, exclude), True, ""
    while job.metadata.uid == uid and not job.status.is_final:
        began, pause, is_syncing = time.monotonic(), POLL_SECONDS, False
        try:
            saved, outputs = saves.changed()
            if not saved:  # so that a large folder does not keep a core busy
                pause = max(pause, 2 * (time.monotonic() - began))
            for output in sorted(outputs):
                on_note(f"{output} changes with each sync, so it starts none any more")
            if saved or is_due:
                is_due, is_syncing = False, True
                if (archive := pack(folder, include, exclude)).digest != shipped:
                    on_note(f"syncing {', '.join(sorted(saved)[:3]) or 'the folder'}")
                    result = client.sync(name, archive, START_SECONDS)
                    shipped, problem = archive.digest, ""
                    saves.note_sync()
                    yield result
            if time.monotonic() - checked_at >= CHECK_SECONDS:
                job, checked_at = client.status(name), time.monotonic()
        except (InputError, ClusterError) as error:
            if isinstance(error, ClusterError) and error.status in (404, 410):
                return
            if isinstance(error, ClusterError) and (error.may_pass or error.status == 409):
                is_due, pause = is_syncing, CHECK_SECONDS
            if str(error) != problem:
                on_note(problem := str(error))
        time.sleep(pause)
