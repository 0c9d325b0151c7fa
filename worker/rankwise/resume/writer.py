"""Carries out a rank's orders to write checkpoints, in background threads."""

import threading
from collections.abc import Callable
from pathlib import Path

from rankwise.probe.work import WORK
from rankwise.protocol.checkpoints import remove_unfinished
from rankwise.protocol.sessions import Opened, Place
from rankwise.protocol.snapshots import Snapshot, SnapshotOrder, Write, WriteResult
from rankwise.resume import checkpoints
from rankwise.resume.contents import Contents
from rankwise.resume.formats import Format
from rankwise.text import one_line

_PROBLEM_BYTES = 300


class CheckpointWriter:
    """Does each step of each write once, however often the order repeats it.

    A write that the coordinator has dropped runs to its end, and may then read a slot that is being
    overwritten. That does no harm, since its folder never gets a manifest.
    """

    def __init__(
        self, opened: Opened, place: Place, kind: Format, report: Callable[[WriteResult], None]
    ) -> None:
        self._job, self._keep, self._place = opened.job, opened.config.keep, place
        self._kind, self._report = kind, report
        self._begun: dict[str, object] = {}  # the latest subject of each step
        self._threads: list[threading.Thread] = []

    def follow(self, order: SnapshotOrder, read_slot: Callable[[Snapshot], Contents]) -> None:
        if (abandoned := order.abandoned) and self._place.local_rank == 0:
            self._start("remove", abandoned, lambda: remove_unfinished(Path(abandoned), self._job))
        if not (write := order.write):
            return
        if write.snapshot.slot is not None:
            self._start(
                "part", write.snapshot, lambda: self.write(write, lambda: read_slot(write.snapshot))
            )
        if write.has_all_parts and self._place.rank == 0:
            self._start("finish", write.snapshot, lambda: self._finish(write))

    def write(self, write: Write, contents: Callable[[], Contents]) -> None:
        """Writes this rank's files on the caller's thread."""
        job, kind, place = self._job, self._kind, self._place
        self._run(write, lambda: checkpoints.write_part(write, job, kind, contents(), place), False)

    def report_failure(self, write: Write, error: Exception) -> None:
        # torch.save reports a full disk as a RuntimeError of its own, on top of the real one.
        causes = (str(one) for one in (error, error.__context__) if isinstance(one, OSError))
        text = next(causes, f"{type(error).__name__}: {error}")
        self._report(WriteResult(write.snapshot.key, problem=one_line(text, _PROBLEM_BYTES)))

    def wait(self, seconds: float) -> None:
        for thread in self._threads:
            thread.join(seconds)

    def _finish(self, write: Write) -> None:
        job, kind, world_size = self._job, self._kind, self._place.world_size
        self._run(write, lambda: checkpoints.finish(write, job, kind, world_size, self._keep), True)

    def _run(self, write: Write, work: Callable[[], None], makes_whole: bool) -> None:
        try:
            with WORK.unwatched():
                work()
        except Exception as error:
            self.report_failure(write, error)
        else:
            self._report(WriteResult(write.snapshot.key, makes_whole))

    def _start(self, step: str, subject: object, work: Callable[[], None]) -> None:
        if self._begun.get(step) != subject:
            self._begun[step] = subject
            thread = threading.Thread(target=work, name=f"rankwise-{step}", daemon=True)
            thread.start()
            self._threads = [*(one for one in self._threads if one.is_alive()), thread]
