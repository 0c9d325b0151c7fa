"""The agent's one entry to this package."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from rankwise.agent import tasks
from rankwise.agent.outputs import writer, written
from rankwise.agent.outputs.copier import Copier
from rankwise.agent.outputs.pod_log import PodLog
from rankwise.agent.settings import Settings
from rankwise.agent.setup.workspace import Workspace
from rankwise.machine import volumes
from rankwise.protocol.outputs import WrittenFiles
from rankwise.protocol.verdict import MESSAGE_BYTES
from rankwise.protocol.work import PATH_BYTES
from rankwise.text import abridge, one_line, plain

# The pause between two rounds of copying, unless that would copy for over a fifth of the time.
COPY_SECONDS = 60.0
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.02, 1.0
# Files get their times from a clock that can be this far behind.
_CLOCK_TICK_NANOSECONDS = 10**7


class OutputService:
    """The agent tells it when ranks start and end, and reads `written_files` after `on_change`.

    It works in rounds, one at a time and each in a thread. A round copies the ranks' files to the
    job's output folder, or in a job without one, counts those that would die with the pod.
    """

    def __init__(
        self, settings: Settings, workspace: Callable[[], Workspace], on_change: Callable[[], None]
    ) -> None:
        """`workspace` returns the present one, which `rankwise sync` can replace."""
        self.written_files: WrittenFiles | None = None
        self._settings, self._workspace, self._on_change = settings, workspace, on_change
        self._is_in_pod, folder = settings.ready_port is not None, settings.job.output_folder
        self._copier = Copier(Path(folder), self._note_progress) if folder else None
        self._log: PodLog | None = None
        self._nodes: list[tuple[int, int]] = []  # each that this pod has run, after since when
        self._has_ranks, self._idle_at = False, 0
        self._asked = self._finished = self._awaited = 0  # the numbers of rounds
        self._found = WrittenFiles()  # by the latest round
        self._progress_at: float | None = None  # None between rounds
        self._wake = asyncio.Event()

    def begin_attempt(self, attempt: int, node: int) -> None:
        """Ranks are about to start."""
        if not self._nodes:
            self._nodes.append((time.time_ns() - _CLOCK_TICK_NANOSECONDS, node))
        elif self._nodes[-1][1] != node:
            self._nodes.append((time.time_ns(), node))
        self._has_ranks = True
        self._refresh()

    def end_attempt(self) -> None:
        """No rank is left. It may be called again, and always before the coordinator is told."""
        if self._has_ranks and (self._copier or self._is_in_pod):
            self._has_ranks = False
            self._ask_for_last_round()
            if self._log:
                self._log.flush()
            self._refresh()

    def copy_now(self) -> None:
        """The pod has been told to stop, and its ranks may use up all of its grace period."""
        if self._copier and self._has_ranks:
            self._asked += 1
            self._wake.set()

    async def run(self, log: PodLog | None = None) -> None:
        """Starts each round, and watches for one that hangs."""
        self._log = log
        await tasks.run_with_services(self._run_rounds(), self._watch())

    async def close(self) -> None:
        """The agent is about to exit. This waits for as long as the copy makes progress."""
        if self._copier and self._nodes:
            self._ask_for_last_round()
            while self._is_round_awaited:
                await asyncio.sleep(_BUSY_POLL_SECONDS)
            self._copier.close()

    def _ask_for_last_round(self) -> None:
        self._idle_at = time.time_ns()
        self._awaited = self._asked = self._asked + 1
        self._wake.set()

    @property
    def _is_stalled(self) -> bool:
        since = self._progress_at
        return since is not None and time.monotonic() - since > writer.STALL_SECONDS

    @property
    def _is_round_awaited(self) -> bool:
        return self._finished < self._awaited and not self._is_stalled

    def _note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def _refresh(self) -> bool:
        """Brings `written_files` up to date, and returns whether it has changed."""
        log, problems = self._log, [self._found.problem]
        if self._is_stalled and self._copier:
            waited = f"{writer.STALL_SECONDS:g} s"
            problems = [f"the output folder lacks files: the volume has not answered for {waited}"]
        problem = "; ".join(filter(None, [*problems, log.problem if log else None]))
        is_busy = self._is_round_awaited or bool(log and log.is_flushing)
        state = replace(
            self._found,
            is_pending=is_busy and not self._has_ranks,
            problem=one_line(problem, MESSAGE_BYTES) or None,
        )
        before, self.written_files = self.written_files, state if state != WrittenFiles() else None
        return self.written_files != before

    async def _watch(self) -> None:
        while True:
            if self._refresh():
                self._on_change()
            await asyncio.sleep(_IDLE_POLL_SECONDS)

    async def _run_rounds(self) -> None:
        pause = COPY_SECONDS
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), pause if self._copier else None)
            self._wake.clear()
            if not self._nodes:
                continue
            number, began = self._asked, time.monotonic()
            self._note_progress()
            try:
                self._found = await tasks.in_daemon_thread(self._round)
            except Exception as error:  # which is no reason to stop training
                self._found = WrittenFiles(problem=f"its files cannot be read or copied: {error!r}")
            self._finished, self._progress_at = number, None
            pause = max(COPY_SECONDS, 4 * (time.monotonic() - began))
            while self._log and self._log.is_flushing and not self._wake.is_set():
                await asyncio.sleep(_BUSY_POLL_SECONDS)
            if self._refresh():
                self._on_change()

    def _round(self) -> WrittenFiles:
        folder = self._settings.job.output_folder
        skipped = [os.path.realpath(one) for one in (self._settings.home, folder) if one]
        since, _ = self._nodes[0]
        files = written.find(
            self._workspace(), since, self._is_in_pod, skipped, self._note_progress
        )
        if not (self._copier and folder):
            return _counted(files)
        if self._is_in_pod and volumes.dies_with_pod(folder):
            return WrittenFiles(problem="the output folder is on no volume that outlives the pod")
        placed = ((self._node_at(file.status.st_ctime_ns), file) for file in files)
        return WrittenFiles(problem=self._copier.update(placed, self._idle_at))

    def _node_at(self, moment: int) -> int:
        """A file belongs to the node that this pod was running when it was written."""
        return next(node for since, node in reversed(self._nodes) if since <= moment)


def _counted(files: Iterable[written.WrittenFile]) -> WrittenFiles:
    """The example is the largest file, which is the likeliest to matter."""
    number, example, largest = 0, None, -math.inf
    for file in files:
        number += 1
        if file.status.st_size > largest:
            example, largest = abridge(plain(file.name), PATH_BYTES), file.status.st_size
    return WrittenFiles(unkept=number, example=example)
