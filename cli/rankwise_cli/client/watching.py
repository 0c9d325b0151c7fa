"""Syncs a job whenever a file in its folder is saved."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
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
# What editors write beside a file while it is open or being saved.
_EDITORS_FILES = ("*.sw[a-p]", "*~", ".#*", "\\#*#", "4913", "*___jb_*___", ".ipynb_checkpoints/")


def sync_on_save(
    client: "Client",
    name: str,
    folder: str | Path,
    include: Sequence[str],
    exclude: Sequence[str],
    on_problem: Callable[[str], None],
) -> Iterator[Revised]:
    job, checked_at = client.status(name), time.monotonic()
    uid, shipped = job.metadata.uid, shipment.recorded(job).digest
    handled = seen = None
    problem = ""
    while job.metadata.uid == uid and not job.status.is_final:
        began = time.monotonic()
        previous, seen = seen, _versions(Path(folder), include, [*_EDITORS_FILES, *exclude])
        pause = max(POLL_SECONDS, 2 * (time.monotonic() - began))
        try:
            if seen == previous != handled:  # so the save has finished
                handled = seen
                if (archive := pack(folder, include, exclude)).digest != shipped:
                    result = client.sync(name, archive, START_SECONDS)
                    shipped, problem = archive.digest, ""
                    yield result
            if time.monotonic() - checked_at >= CHECK_SECONDS:
                job, checked_at = client.status(name), time.monotonic()
        except (InputError, ClusterError) as error:
            if isinstance(error, ClusterError) and error.status in (404, 410):
                return
            if isinstance(error, ClusterError) and (error.may_pass or error.status == 409):
                handled, pause = None, CHECK_SECONDS
            if str(error) != problem:
                on_problem(problem := str(error))
        time.sleep(pause)


def _versions(folder: Path, include: Sequence[str], exclude: Sequence[str]) -> object:
    """A value that changes with any file that would be shipped."""
    with contextlib.suppress(OSError):  # a file has gone in the middle of a save
        try:
            files = list_files(folder, include, exclude).files
        except InputError as error:
            return str(error)
        return {name: (folder / name).lstat().st_ctime_ns for name in files}
    return time.monotonic()
