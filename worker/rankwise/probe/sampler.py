"""Takes one look at this process."""

import contextlib
import sys
import threading
import time
from collections.abc import Sequence

from rankwise.diagnosis import frames, hints
from rankwise.diagnosis.frames import Frame
from rankwise.probe.exits import Exits
from rankwise.probe.recorder import Recorder
from rankwise.probe.steps import STEPS
from rankwise.protocol.samples import Sample
from rankwise.protocol.signs import STILL_SECONDS, Group, Sighting, Stance
from rankwise.text import abridge

_STACK_BYTES = 4000
_EXCHANGES = ("send", "recv", "isend", "irecv", "batch_isend_irecv")


class Sampler:
    def __init__(self, folder: str) -> None:
        self.recorder, self.exits = Recorder(folder), Exits(folder)
        self._folder = folder
        self._beats, self._marks, self._moved = -1, "", time.monotonic()
        self._groups: tuple[Group, ...] | None = None  # as read since the last move
        self._has_joined = self._is_surveyed = False
        self._left_at: str | None = None

    def note_leaving(self) -> None:
        self.recorder.note_memberships()
        self._has_joined = True
        self._left_at = frames.own_line(frames.walk(sys._getframe()), self._folder)

    def sample(self, rank: int, survey: bool = False, goodbye: bool = False) -> Sample:
        """While the script takes steps, this reads neither its stack nor the recorder."""
        beats, ending = STEPS.beats, self.exits.ending(goodbye)
        is_stepping, self._beats = beats != self._beats and not (survey or goodbye), beats
        is_joined, counts, stack = self.recorder.world() is not None, {}, []
        self._has_joined |= is_joined
        with contextlib.suppress(Exception):
            self.recorder.note_memberships()
            counts = {} if is_stepping else self.recorder.counts()
        if not is_stepping:
            stack = frames.walk(sys._current_frames().get(threading.main_thread().ident or 0))
        stance, location = _stance(stack), frames.own_line(stack, self._folder)
        # Where collectives are not recorded, only the stack can show that they go on.
        marks = (
            f"{beats} {stance == Stance.MEETING} {is_joined} {counts or (is_joined and location)}"
        )
        if (marks := f"{hash(marks):x}") != self._marks:
            self._marks, self._moved, self._groups = marks, time.monotonic(), None
        outstanding = [name for name, it in counts.items() if any(a != b for a, b in it)]
        is_stuck = outstanding and time.monotonic() - self._moved >= STILL_SECONDS
        has_left = self._has_joined and not is_joined
        if survey and not self._is_surveyed:
            self._read_groups(list(counts), with_lines=True, has_failed=False)
            self._is_surveyed = True
        elif is_stuck and self._groups is None:
            self._read_groups(list(counts), with_lines=False, has_failed=False)
        if has_left or goodbye:
            stance = Stance.EXITED if goodbye else Stance.LEFT
            location = (ending and ending.location) or self._left_at
        sighting = Sighting(
            rank,
            stance,
            location,
            abridge(frames.show(stack), _STACK_BYTES) if stack and not goodbye else None,
            tuple(key for key, _ in self.recorder.memberships.values()),
            self._groups or (),
            marks=marks,
        )
        return Sample(
            STEPS.pulse(),
            sighting,
            has_joined=self._has_joined,
            awaits_gpu="nccl" in outstanding,
            is_surveyed=self._is_surveyed,
            ending=ending,
            is_goodbye=goodbye,
        )

    def read_last_collectives(self, patience: float) -> None:
        """For a process on its way out: they show which one it never entered, or failed in."""
        ending = self.exits.ending(is_goodbye=True)
        has_failed = bool(ending and ending.code)
        if ending and has_failed and not hints.echo_in(ending.chain):
            return  # its own error says it all
        # NCCL's events may be gone by now, so its entries are read only once all are retired.
        deadline = time.monotonic() + (0 if has_failed else patience)
        while (busy := self._nccl_is_busy()) and time.monotonic() < deadline:
            time.sleep(0.01)
        backends = [it for it in self.recorder.counts() if it != "nccl" or not busy]
        if backends:
            self._read_groups(backends, with_lines=has_failed, has_failed=has_failed)

    def _nccl_is_busy(self) -> bool:
        return any(a != b for a, b in self.recorder.counts().get("nccl", []))

    def _read_groups(self, backends: list[str], with_lines: bool, has_failed: bool) -> None:
        self._groups = ()
        with contextlib.suppress(Exception):
            found = (self.recorder.groups(it, with_lines, has_failed) for it in backends)
            self._groups = tuple(group for groups in found for group in groups)


def _stance(stack: Sequence[Frame]) -> Stance:
    if any(it.function == "init_process_group" and "/torch/" in it.file for it in stack):
        return Stance.MEETING
    file, _, function = stack[-1] if stack else Frame("", 0, "")
    if file.endswith("/jax/_src/distributed.py"):
        return Stance.MEETING
    if file.endswith("/torch/utils/file_baton.py"):
        return Stance.LOCKED
    if file.endswith(("/torch/distributed/distributed_c10d.py", "/torch/distributed/utils.py")):
        return Stance.EXCHANGING if function in _EXCHANGES else Stance.CALLING
    return Stance.EXCHANGING if "/torch/distributed/pipelining/" in file else Stance.BUSY
