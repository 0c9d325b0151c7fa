"""Builds a sample of this rank: its progress, where it is, and its latest collectives."""

import contextlib
import itertools
import math
import sys
import time
from dataclasses import replace

from rankwise.diagnosis import frames, hints
from rankwise.diagnosis.frames import Frame
from rankwise.probe import gpu
from rankwise.probe.activity import activity_of, is_inside
from rankwise.probe.exits import Exits
from rankwise.probe.flight_recorder import FlightRecorder
from rankwise.probe.groups import world
from rankwise.probe.stack import main_stack
from rankwise.probe.steps import STEPS
from rankwise.probe.work import WORK
from rankwise.protocol.rank_state import (
    IDLE_SECONDS,
    URGENT_IDLE_SECONDS,
    Group,
    RankActivity,
    RankState,
)
from rankwise.protocol.samples import READ_EARLY, SURVEY, Sample, ScriptExit
from rankwise.splits.timer import StepTimer
from rankwise.text import abridge

# These limits keep a rank's state within the size of a message.
_STACK_BYTES, _MAX_REPORTED = 4000, 16
# A pending send may not show in the counts, since PyTorch numbers sends and collectives apart but
# reports both in the same counters. So the entries are read without a reason too, this often.
_UNPROMPTED_SECONDS = 10.0
_WAITING = (RankActivity.IN_COLLECTIVE, RankActivity.IN_UNRECORDED_CALL)

_Counts = dict[str, list[tuple[int, int]]]  # as `FlightRecorder.counts` returns them


class _Observation:
    """What one sample has read. The stack and the counts are empty while the script takes steps."""

    # No dataclass, since building one would add to the start of every rank.
    def __init__(
        self,
        stack: list[Frame],
        activity: RankActivity,
        location: str | None,
        counts: _Counts,
        is_joined: bool,
    ) -> None:
        self.stack, self.activity, self.location = stack, activity, location
        self.counts, self.is_joined = counts, is_joined
        self.busy_backends = _busy_backends(counts)


def _busy_backends(counts: _Counts) -> list[str]:
    """The backends on which a collective has been enqueued and has not completed."""
    return [
        backend
        for backend, groups in counts.items()
        if any(enqueued != completed for enqueued, completed in groups)
    ]


class Sampler:
    """Builds a rank's samples, and remembers when it last progressed and what was read since.

    The probe calls it. The longer a rank makes no progress, the more is read: first only its step
    count, then its stack and the flight recorder's counters, and at last the recorder's entries.
    """

    def __init__(self, folder: str) -> None:
        self.recorder, self.exits = FlightRecorder(folder), Exits(folder)
        self.timer = StepTimer(lambda: STEPS.counted_step, self.recorder.is_capturing)
        self._folder = folder
        self._ticks, self._progress_key, self._progressed_at = -1, "", time.monotonic()
        self._groups: tuple[Group, ...] | None = None  # None until read since the last progress
        self._read_at = -math.inf
        self._has_joined = self._is_leaving = self._is_surveyed = self._is_gpu_stuck = False
        self._left_at: str | None = None
        self._has_read_last = False

    def note_joining(self) -> None:
        """Called just before `init_process_group`."""
        if not world():
            self._is_leaving = False
            self.recorder.begin_new_world()

    def note_leaving(self) -> None:
        """Called just before the default group is destroyed, while the groups can still be read."""
        self.recorder.joined_groups.refresh()
        self._has_joined = self._is_leaving = True
        self._left_at = frames.user_location(frames.walk(sys._getframe()), self._folder)

    def sample(self, rank: int, requests: bytes = b"", is_final: bool = False) -> Sample:
        """Takes one sample. While the script takes steps, no stack or recorder is read."""
        ticks, script_exit = STEPS.ticks, self.exits.script_exit(is_final)
        seen = self._observe(ticks, is_forced=SURVEY in requests or is_final)
        self._track_progress(ticks, seen)
        has_left = self._has_left(seen)
        if SURVEY in requests and not self._is_surveyed:
            self._survey(seen, is_final)
        elif self._should_read_groups(seen, has_left, is_urgent=READ_EARLY in requests):
            backends = self._readable_backends(seen, is_final)
            self._read_groups(backends, with_lines=False, location=seen.location)
        is_waiting = seen.activity in _WAITING and not script_exit
        handled_exception = self.exits.handled_exception(ticks, is_waiting)
        state = self._state(rank, seen, script_exit, has_left, is_final)
        split = self.timer.split(rank)
        return Sample(
            replace(STEPS.progress(), work=WORK.sample(), splits=(split,) if split else ()),
            state,
            has_joined=self._has_joined,
            awaits_gpu=self._awaits_gpu(seen),
            is_surveyed=self._is_surveyed,
            script_exit=script_exit,
            is_final=is_final,
            handled_exception=handled_exception,
        )

    def live_stack(self, rank: int) -> RankState:
        """Where the main thread is right now, even while it takes steps."""
        stack = main_stack()
        location, text = frames.user_location(stack, self._folder), frames.format_stack(stack)
        return RankState(rank, activity_of(stack, True), location, abridge(text, _STACK_BYTES))

    def read_last_collectives(self, timeout: float) -> None:
        """Reads an exiting rank's collectives, to show which one it never entered or failed in.

        It waits up to `timeout` seconds for NCCL's outstanding collectives to complete.
        """
        self._has_read_last = True
        script_exit = self.exits.script_exit(is_final=True)
        has_failed = bool(script_exit and script_exit.code)
        readable: list[str] = []
        # A rank that failed by itself needs none: its error is the explanation.
        if not has_failed or (script_exit and hints.secondary_failure_in(script_exit.chain)):
            # NCCL's events may be gone by now, so its entries are read only once all are retired.
            deadline = time.monotonic() + (0 if has_failed else timeout)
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

    def _observe(self, ticks: int, is_forced: bool) -> _Observation:
        """Reads the stack and the counters, if the script has not stepped or `is_forced`."""
        is_stepping, self._ticks = ticks != self._ticks and not is_forced, ticks
        is_joined = world() is not None
        self._has_joined |= is_joined
        stack = [] if is_stepping else main_stack()
        counts: _Counts = {}
        is_recorded = False
        with contextlib.suppress(Exception):
            self.recorder.joined_groups.refresh()
            if not is_stepping:
                counts, is_recorded = self.recorder.counts(), self.recorder.records_collectives()
        activity = activity_of(stack, is_recorded)
        location = frames.user_location(stack, self._folder)
        return _Observation(stack, activity, location, counts, is_joined)

    def _track_progress(self, ticks: int, seen: _Observation) -> None:
        """Notes the time if the rank has progressed, which also outdates the groups read."""
        is_in_rendezvous = seen.activity == RankActivity.IN_RENDEZVOUS
        key = f"{hash((ticks, is_in_rendezvous, seen.is_joined, str(seen.counts))):x}"
        # After the script's end, the counts can still change as the watchdog catches up. That is
        # no progress, and must not discard the last collectives, which cannot be read again.
        if not self._has_read_last and key != self._progress_key:
            self._progress_key, self._progressed_at, self._groups = key, time.monotonic(), None

    def _has_left(self, seen: _Observation) -> bool:
        """Whether the rank has destroyed its process group, or has nothing left to do but that."""
        if self._has_joined and not seen.is_joined and seen.activity != RankActivity.IN_RENDEZVOUS:
            return True
        # On NCCL that call waits for the rank's own collectives, and then for its node's ranks.
        is_destroying = self._is_leaving and is_inside(seen.stack, "destroy_process_group")
        return is_destroying and not seen.busy_backends

    def _should_read_groups(self, seen: _Observation, has_left: bool, is_urgent: bool) -> bool:
        """Entries are costly, so they are read once in a pause, and only if they may matter."""
        now = time.monotonic()
        threshold = URGENT_IDLE_SECONDS if is_urgent else IDLE_SECONDS
        if self._groups is not None or now - self._progressed_at < threshold:
            return False
        # A call can also block before the counts show it, as when NCCL connects on first use.
        may_wait = seen.activity in _WAITING or is_inside(seen.stack, "_engine_run_backward")
        if self.recorder.joined_groups.uses_nccl:
            may_wait |= is_urgent or now - self._read_at >= _UNPROMPTED_SECONDS
        return bool(seen.busy_backends) or may_wait or has_left

    def _survey(self, seen: _Observation, is_final: bool) -> None:
        """After a failure, collects the evidence that would disturb a healthy script."""
        backends = self._readable_backends(seen, is_final)
        self._read_groups(backends, with_lines=True, location=seen.location)
        with contextlib.suppress(Exception):
            self._is_gpu_stuck = not is_final and gpu.is_stuck()
        self._is_surveyed = True

    def _readable_backends(self, seen: _Observation, is_final: bool) -> list[str]:
        # The events of a destroyed group's unfinished collectives may be gone.
        is_unsafe = "nccl" in seen.busy_backends and (is_final or not seen.is_joined)
        return [name for name in self._backends(seen.counts) if name != "nccl" or not is_unsafe]

    def _awaits_gpu(self, seen: _Observation) -> bool:
        is_waiting = seen.activity in _WAITING or any(group.pending for group in self._groups or ())
        return "nccl" in seen.busy_backends or (
            self.recorder.joined_groups.uses_nccl and is_waiting
        )

    def _state(
        self,
        rank: int,
        seen: _Observation,
        script_exit: ScriptExit | None,
        has_left: bool,
        is_final: bool,
    ) -> RankState:
        activity, location, stack = seen.activity, seen.location, seen.stack
        if has_left or is_final:
            activity = RankActivity.EXITED if is_final else RankActivity.LEFT_GROUP
            location = (script_exit and script_exit.location) or self._left_at
        return RankState(
            rank,
            activity,
            location,
            abridge(frames.format_stack(stack), _STACK_BYTES) if stack and not is_final else None,
            tuple(member.key for member in self.recorder.joined_groups.by_name.values()),
            self._groups or (),
            progress_key=self._progress_key,
            is_gpu_stuck=self._is_gpu_stuck,
        )

    def _backends(self, counts: _Counts) -> list[str]:
        """The backends in use. An NCCL group without any call counts, as that is evidence too."""
        return sorted({*counts, *["nccl"] * self.recorder.joined_groups.uses_nccl})

    def _nccl_is_busy(self) -> bool:
        return "nccl" in _busy_backends(self.recorder.counts())

    def _read_groups(
        self,
        backends: list[str],
        with_lines: bool,
        has_failed: bool = False,
        location: str | None = None,
    ) -> None:
        """Reads the recorder's entries. If there are too many groups, waiting ones are kept."""
        self._groups, self._read_at = (), time.monotonic()
        with contextlib.suppress(Exception):
            read = self.recorder.groups
            found = (read(backend, with_lines, has_failed, location) for backend in backends)
            groups = sorted(itertools.chain(*found), key=lambda group: not group.pending)
            self._groups = tuple(groups[:_MAX_REPORTED])
