"""Takes one look at this process."""

import contextlib
import itertools
import sys
import time
from collections.abc import Sequence

from rankwise.diagnosis import frames, hints
from rankwise.diagnosis.frames import Frame
from rankwise.probe.exits import Exits
from rankwise.probe.recorder import Recorder
from rankwise.probe.stack import main_stack
from rankwise.probe.steps import STEPS
from rankwise.protocol.samples import Sample
from rankwise.protocol.signs import STILL_SECONDS, Group, Sighting, Stance
from rankwise.text import abridge

# With these, a sighting fits in a message.
_STACK_BYTES, _MAX_REPORTED = 4000, 16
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
        is_recorded = False
        with contextlib.suppress(Exception):
            self.recorder.note_memberships()
            if not is_stepping:
                stack, counts = main_stack(), self.recorder.counts()
                is_recorded = self.recorder.sees_everything(counts)
        stance, location = _stance(stack, is_recorded), frames.own_line(stack, self._folder)
        marks = f"{hash((beats, stance == Stance.MEETING, is_joined, str(counts))):x}"
        if marks != self._marks:
            self._marks, self._moved, self._groups = marks, time.monotonic(), None
        outstanding = [name for name, it in counts.items() if any(a != b for a, b in it)]
        is_stuck = outstanding and time.monotonic() - self._moved >= STILL_SECONDS
        has_left = self._has_joined and not is_joined and stance != Stance.MEETING
        # The events of a destroyed group's unfinished collectives may be gone.
        is_unsafe = "nccl" in outstanding and (goodbye or not is_joined)
        readable = [it for it in counts if it != "nccl" or not is_unsafe]
        if survey and not self._is_surveyed:
            self._read_groups(readable, with_lines=True, has_failed=False)
            self._is_surveyed = True
        elif is_stuck and self._groups is None:
            self._read_groups(readable, with_lines=False, has_failed=False)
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

    def glimpse(self, rank: int) -> Sighting:
        stack = main_stack()
        location, text = frames.own_line(stack, self._folder), frames.show(stack)
        return Sighting(rank, _stance(stack, True), location, abridge(text, _STACK_BYTES))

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
            groups = sorted(itertools.chain(*found), key=lambda it: not it.pending)
            self._groups = tuple(groups[:_MAX_REPORTED])


def _stance(stack: Sequence[Frame], is_recorded: bool) -> Stance:
    if any(it.function == "init_process_group" and "/torch/" in it.file for it in stack):
        return Stance.MEETING
    file, _, function = stack[-1] if stack else Frame("", 0, "")
    if file.endswith("/jax/_src/distributed.py"):
        return Stance.MEETING
    if file.endswith("/torch/utils/file_baton.py"):
        return Stance.LOCKED
    if file.endswith(("/torch/distributed/distributed_c10d.py", "/torch/distributed/utils.py")):
        return Stance.CALLING if is_recorded and function not in _EXCHANGES else Stance.EXCHANGING
    return Stance.EXCHANGING if "/torch/distributed/pipelining/" in file else Stance.BUSY
