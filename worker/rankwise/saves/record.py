"""Enters the script's finished saves, its renames and its loads in `WORK`. Nothing here raises."""

import contextlib
import functools
import os
import re
import stat
import time
from dataclasses import replace

from rankwise.machine.volumes import dies_with_pod
from rankwise.probe.steps import STEPS
from rankwise.probe.work import WORK
from rankwise.protocol.outputs import OUTPUT_DIR
from rankwise.protocol.work import PATH_BYTES, Reason, ScriptSave, Source
from rankwise.saves.attempt import ATTEMPT
from rankwise.text import abridge

# A load after more steps than this is no resume. A few may come first, since PyTorch takes a dummy
# step to load an optimizer's state, and a script may warm up.
_STEPS_BEFORE_RESUMING = 3
# Times can be coarse, and a file that the script opened may get its own only when it is closed.
_SLACK_SECONDS = 2.0
_TRAINER_FOLDER = re.compile(r"/checkpoint-(\d+)/")

_latest_path = ""  # that of `WORK.saved`, in full


def note_save(path: str, step: int | None, began: float) -> None:
    """Notes a whole file or folder, given the step and the monotonic time when its save began."""
    global _latest_path
    with contextlib.suppress(Exception):
        path = os.path.realpath(path)
        ATTEMPT.add_own(path)
        if step is None or not (times := _modification_times(path)):
            return
        # A folder may also hold files from long before.
        since = max(times) - (time.monotonic() - began) - _SLACK_SECONDS
        first = WORK.saved.first_time if WORK.saved else min(one for one in times if one >= since)
        is_ephemeral = ATTEMPT.settings.is_in_pod and _is_ephemeral(os.path.dirname(path))
        shown, _latest_path = abridge(path, PATH_BYTES), path
        WORK.saved = ScriptSave(
            ATTEMPT.settings.attempt, step, shown, max(times), first, is_ephemeral
        )
        if is_ephemeral:
            WORK.warn(Reason.EPHEMERAL_SAVE, _ephemeral_warning(os.path.dirname(path)))


def note_rename(source: str, target: str) -> None:
    """Follows a rename of something that this process has saved. Both paths are real ones."""
    global _latest_path
    ATTEMPT.add_own(target)
    if WORK.saved and _latest_path == source:
        _latest_path = target
        WORK.saved = replace(WORK.saved, path=abridge(_latest_path, PATH_BYTES))


def may_resume() -> bool:
    """Whether a load at this moment could be a resume. It is cheap, so ask before looking."""
    reported = (STEPS.reported_step or 0) - (STEPS.reported_start or 0)
    steps = max(STEPS.counted_step or 0, reported)
    return ATTEMPT.settings.earlier is not None and steps <= _STEPS_BEFORE_RESUMING


def note_load(path: str, step: int | None = None) -> None:
    """Notes a file that has been read. `step` is what its contents say, if anything."""
    with contextlib.suppress(Exception):
        if not (earlier := ATTEMPT.settings.earlier) or not may_resume():
            return
        path, modified = os.path.realpath(path), os.stat(path).st_mtime
        if not all(ATTEMPT.is_from_earlier(one, modified) for one in (path, os.path.dirname(path))):
            return
        shown = [abridge(one, PATH_BYTES) for one in (path, os.path.dirname(path))]
        if earlier.path in shown and modified <= earlier.time + _SLACK_SECONDS:
            step = earlier.step
        elif step is None and (numbers := _TRAINER_FOLDER.findall(path)):
            step = int(numbers[-1])
        # A checkpoint may be several files, of which only one tells the step.
        if step is not None or not WORK.resumed:
            WORK.resume(Source.SCRIPT, step)


def _modification_times(path: str) -> list[float]:
    """Of a file, or of the files in a folder. A device or a pipe has none that matters."""
    found = os.stat(path)
    if not stat.S_ISDIR(found.st_mode):
        return [found.st_mtime] if stat.S_ISREG(found.st_mode) else []
    with os.scandir(path) as entries:
        return [entry.stat().st_mtime for entry in entries if entry.is_file()]


def _ephemeral_warning(folder: str) -> str:
    remedy = "unless it copies its checkpoints elsewhere, save them to a volume"
    if OUTPUT_DIR in os.environ:
        remedy = f"a new pod gets no copy back, so to resume from them, save in ${OUTPUT_DIR}"
    return f"the script saves to {abridge(folder, PATH_BYTES)}, which dies with its pod; {remedy}"


@functools.lru_cache(64)
def _is_ephemeral(folder: str) -> bool:
    return dies_with_pod(folder)
