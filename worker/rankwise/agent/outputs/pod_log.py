"""Keeps a copy of the pod's log on the volume, in the form of `kubectl logs --timestamps`."""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

from rankwise import console
from rankwise.agent.outputs import writer
from rankwise.agent.settings import Settings
from rankwise.protocol.outputs import LOG_START, LOGS_FOLDER, LogFile
from rankwise.text import count

# The most that waits in memory for the volume. Further lines are left out of the copy.
BUFFER_BYTES = 16 * 2**20
PAUSE_SECONDS = 1.0
# How long the agent's start waits for the job's folder to be made.
FOLDER_SECONDS = 5.0
_BATCH_BYTES = 2**20


class PodLog:
    """Holds the lines that are not on the volume yet, and the thread that takes them there.

    Any thread may call it. Only `wait_for_folder` and `close` wait for the volume.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._writer = file, writer.Writer()
        self._lock, self._hurry = threading.Lock(), threading.Event()
        self._waiting = bytearray()
        self._written = self._flush_to = 0  # offsets in the file
        self._lost = self._gap = 0  # lines that were left out: in all, and since the last one kept
        self._heading = ""  # the latest attempt's, if it is in that gap
        self._error: OSError | None = None  # of the latest write
        self._busy_since: float | None = time.monotonic()
        self._tried_folder, self._is_closed = threading.Event(), False
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_flushing(self) -> bool:
        """Whether lines from before `flush` are still on their way, and worth waiting for."""
        return self._written < self._flush_to and not self._is_stalled

    @property
    def problem(self) -> str | None:
        if self._is_stalled:
            reason = f"the volume has not answered for {writer.STALL_SECONDS:g} s"
        elif error := self._error:
            reason = error.strerror or str(error)
        elif self._lost and not self._gap:
            return f"its log in the output folder lacks {count(self._lost, 'line')}"
        else:
            return None
        return f"its log cannot be written to the output folder: {reason}"

    def wait_for_folder(self) -> None:
        self._tried_folder.wait(FOLDER_SECONDS)

    def add(self, text: str) -> None:
        """Takes whole lines."""
        with self._lock:
            # After a gap it waits for some room, or there would be a gap in every other line.
            if len(self._waiting) < (BUFFER_BYTES // 2 if self._gap else BUFFER_BYTES):
                self._end_gap()
                self._keep(text)
            else:
                self._gap += text.count("\n")
                self._lost += text.count("\n")
                if text.startswith(console.HEADING):
                    self._heading = text[: text.index("\n") + 1]
            if len(self._waiting) >= _BATCH_BYTES and not self._error:
                self._hurry.set()

    def flush(self) -> None:
        """Has the lines so far written at once. It does not wait: see `is_flushing`."""
        with self._lock:
            self._end_gap()
            self._flush_to = self._written + len(self._waiting)
        self._hurry.set()

    def close(self) -> None:
        self.flush()
        while self.is_flushing:
            time.sleep(0.005)
        self._is_closed = True
        self._writer.kill()
        self._hurry.set()

    @property
    def _is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > writer.STALL_SECONDS

    def _end_gap(self) -> None:
        if self._gap:
            lines = count(self._gap, "line")
            self._keep(f"[rankwise] the volume could not take {lines} here\n{self._heading}")
            self._gap, self._heading = 0, ""

    def _keep(self, text: str) -> None:
        stamp = f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S.%fZ}"
        lines = "".join(f"{stamp} {line}\n" for line in text.split("\n")[:-1])
        self._waiting += lines.encode(errors="backslashreplace")

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # the first write will report it
            os.makedirs(self._file.parent, exist_ok=True)
        self._busy_since = None
        self._tried_folder.set()
        while not self._is_closed:
            self._hurry.clear()
            self._write_batch()
            is_behind = len(self._waiting) >= _BATCH_BYTES or self._written < self._flush_to
            if self._error or not is_behind:
                self._hurry.wait(PAUSE_SECONDS)
        self._writer.close()

    def _write_batch(self) -> None:
        with self._lock:
            batch = bytes(self._waiting[:_BATCH_BYTES])
        if not batch:
            return
        self._busy_since = time.monotonic()
        try:
            self._writer.append(self._file, self._written, batch)
        except OSError as error:
            self._error, self._flush_to = error, 0
        else:
            with self._lock:
                del self._waiting[: len(batch)]
                self._written, self._error = self._written + len(batch), None
        self._busy_since = None


@contextlib.contextmanager
def keeping_log(settings: Settings) -> Iterator[PodLog | None]:
    """Makes the job's output folder, if it has one, and copies all that is logged meanwhile."""
    job, pod = settings.job, settings.position.node
    if not job.output_folder:
        yield None
        return
    name = LogFile.of(job.name or "", job.run_id, pod, settings.incarnation, time.time()).name
    pod_log = PodLog(file := Path(job.output_folder, LOGS_FOLDER, name))
    console.copy_to(pod_log.add)
    if settings.ready_port is not None:  # in a pod
        attempt = settings.handover.history.attempt + 1
        console.write(console.STDERR, f"{LOG_START}{attempt}, and is kept in {file}\n")
    pod_log.wait_for_folder()
    try:
        yield pod_log
    except Exception:  # Python itself prints this, but past the copy
        pod_log.add(traceback.format_exc())
        raise
    finally:
        console.flush()
        console.copy_to(None)
        pod_log.close()
