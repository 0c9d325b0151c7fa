"""Takes one look at this process."""

import contextlib
import itertools
import math
import sys
import time

from rankwise.diagnosis import frames, hints
from rankwise.diagnosis.frames import Frame
from rankwise.probe import gpu
from rankwise.probe.activity import activity_of, is_inside
from rankwise.probe.exits import Exits
from rankwise.probe.flight_recorder import FlightRecorder
from rankwise.probe.groups import world
from rankwise.probe.stack import main_stack
from rankwise.probe.steps import STEPS
from rankwise.protocol.rank_state import (
    STILL_SECONDS,
    URGENT_STILL_SECONDS,
    Group,
    RankActivity,
    RankState,
)
from rankwise.protocol.samples import READ_EARLY, SURVEY, Sample
from rankwise.text import abridge

# With these, a state fits in a message.
_STACK_BYTES, _MAX_REPORTED = 4000, 16
# A pending send may not show in the counts, since PyTorch numbers sends and collectives apart but
# reports both in the same counters. So the entries are read without a reason too, this often.
_UNPROMPTED_SECONDS = 10.0
_WAITING = (RankActivity.IN_COLLECTIVE, RankActivity.IN_UNRECORDED_CALL)


class Sampler:
    """Builds a rank's samples, and remembers when the rank last moved and what was read since."""

    def __init__(self, folder: str) -> None:
        self.recorder, self.exits = FlightRecorder(folder), Exits(folder)
        self._folder = folder
        self._beats, self._marks, self._moved = -1, "", time.monotonic()
        self._groups: tuple[Group, ...] | None = None  # as read since the last move
        self._read_at = -math.inf
        self._has_joined = self._is_leaving = self._is_surveyed = self._is_gpu_stuck = False
        self._left_at: str | None = None
        self._has_read_last = False

    def note_joining(self) -> None:
        if not world():
            self._is_leaving = False
            self.recorder.begin_anew()

    def note_leaving(self) -> None:
        self.recorder.memberships.refresh()
        self._has_joined = self._is_leaving = True
        self._left_at = frames.own_line(frames.walk(sys._getframe()), self._folder)

    def sample(self, rank: int, requests: bytes = b"", goodbye: bool = False) -> Sample:
        """While the script takes steps, this reads neither its stack nor the recorder."""
        beats, ending, survey = STEPS.beats, self.exits.ending(goodbye), SURVEY in requests
        is_stepping, self._beats = beats != self._beats and not (survey or goodbye), beats
        is_joined, memberships = world() is not None, self.recorder.memberships
        self._has_joined |= is_joined
        stack, counts, is_recorded = self._look(is_stepping)
        activity, location = activity_of(stack, is_recorded), frames.own_line(stack, self._folder)
        self._note_marks((beats, activity == RankActivity.IN_RENDEZVOUS, is_joined, str(counts)))
        outstanding = [name for name, pairs in counts.items() if any(a != b for a, b in pairs)]
        # On NCCL that call waits for the rank's own collectives, and then for its node's ranks.
        is_destroying = self._is_leaving and is_inside(stack, "destroy_process_group")
        has_left = (
            self._has_joined and not is_joined and activity != RankActivity.IN_RENDEZVOUS
        ) or (is_destroying and not outstanding)
        # A call can also block before the counts show it, as when NCCL connects on first use.
        may_wait = activity in _WAITING or is_inside(stack, "_engine_run_backward")
        is_urgent = READ_EARLY in requests
        if memberships.uses_nccl:
            may_wait |= is_urgent or time.monotonic() - self._read_at >= _UNPROMPTED_SECONDS
        patience = URGENT_STILL_SECONDS if is_urgent else STILL_SECONDS
        is_due = self._groups is None and time.monotonic() - self._moved >= patience
        # The events of a destroyed group's unfinished collectives may be gone.
        is_unsafe = "nccl" in outstanding and (goodbye or not is_joined)
        readable = [name for name in self._backends(counts) if name != "nccl" or not is_unsafe]
        if survey and not self._is_surveyed:
            self._read_groups(readable, with_lines=True, location=location)
            with contextlib.suppress(Exception):
                self._is_gpu_stuck = not goodbye and gpu.is_stuck()
            self._is_surveyed = True
        elif is_due and (outstanding or may_wait or has_left):
            self._read_groups(readable, with_lines=False, location=location)
        handling = self.exits.handling(beats, is_waiting=activity in _WAITING and not ending)
        is_waiting = activity in _WAITING or any(group.pending for group in self._groups or ())
        awaits_gpu = "nccl" in outstanding or (memberships.uses_nccl and is_waiting)
        if has_left or goodbye:
            activity = RankActivity.EXITED if goodbye else RankActivity.LEFT_GROUP
            location = (ending and ending.location) or self._left_at
        state = RankState(
            rank,
            activity,
            location,
            abridge(frames.show(stack), _STACK_BYTES) if stack and not goodbye else None,
            tuple(member.key for member in memberships.by_name.values()),
            self._groups or (),
            marks=self._marks,
            is_gpu_stuck=self._is_gpu_stuck,
        )
        return Sample(
            STEPS.progress(),
            state,
            has_joined=self._has_joined,
            awaits_gpu=awaits_gpu,
            is_surveyed=self._is_surveyed,
            ending=ending,
            is_goodbye=goodbye,
            handling=handling,
        )

    def live_stack(self, rank: int) -> RankState:
        stack = main_stack()
        location, text = frames.own_line(stack, self._folder), frames.show(stack)
        return RankState(rank, activity_of(stack, True), location, abridge(text, _STACK_BYTES))

    def read_last_collectives(self, patience: float) -> None:
        """For a process on its way out: they show which one it never entered, or failed in."""
        self._has_read_last = True
        ending = self.exits.ending(is_goodbye=True)
        has_failed = bool(ending and ending.code)
        readable: list[str] = []
        if not has_failed or (
            ending and hints.secondary_failure_in(ending.chain)
        ):  # or its error says it all
            # NCCL's events may be gone by now, so its entries are read only once all are retired.
            deadline = time.monotonic() + (0 if has_failed else patience)
            while (busy := self._nccl_is_busy()) and time.monotonic() < deadline:
                time.sleep(0.01)
            backends = self._backends(self.recorder.counts())
            readable = [name for name in backends if name != "nccl" or not busy]
        if readable:
            self._read_groups(readable, with_lines=has_failed, has_failed=has_failed)
        # NCCL's peers never notice an exit, so only this can prove that they wait in vain.
        if "nccl" not in readable and (totals := self.recorder.nccl_totals()):
            others = [group for group in self._groups or () if group.backend != "nccl"]
            self._groups = (*others, *totals)[:_MAX_REPORTED]

    def _look(
        self, is_stepping: bool
    ) -> tuple[list[Frame], dict[str, list[tuple[int, int]]], bool]:
        """The stack, the recorder's counts, and whether those would show a collective."""
        stack = [] if is_stepping else main_stack()
        with contextlib.suppress(Exception):
            self.recorder.memberships.refresh()
            if not is_stepping:
                return stack, self.recorder.counts(), self.recorder.sees_everything()
        return stack, {}, False

    def _note_marks(self, signs_of_progress: tuple[object, ...]) -> None:
        # After the script's end, the counts can still change as the watchdog catches up. That is
        # no progress, and must not discard the last collectives, which cannot be read again.
        if not self._has_read_last and (marks := f"{hash(signs_of_progress):x}") != self._marks:
            self._marks, self._moved, self._groups = marks, time.monotonic(), None

    def _backends(self, counts: dict[str, list[tuple[int, int]]]) -> list[str]:
        """Those that are in use. That an NCCL group has had no call at all is evidence too."""
        return sorted({*counts, *["nccl"] * self.recorder.memberships.uses_nccl})

    def _nccl_is_busy(self) -> bool:
        return any(a != b for a, b in self.recorder.counts().get("nccl", []))

    def _read_groups(
        self,
        backends: list[str],
        with_lines: bool,
        has_failed: bool = False,
        location: str | None = None,
    ) -> None:
        self._groups, self._read_at = (), time.monotonic()
        with contextlib.suppress(Exception):
            read = self.recorder.groups
            found = (read(backend, with_lines, has_failed, location) for backend in backends)
            groups = sorted(itertools.chain(*found), key=lambda group: not group.pending)
            self._groups = tuple(groups[:_MAX_REPORTED])
