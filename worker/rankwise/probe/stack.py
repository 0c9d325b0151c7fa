"""The main thread's stack and the exception that it is handling, as seen from any thread."""

import gc
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from rankwise.diagnosis import frames
from rankwise.diagnosis.frames import Frame


def main_stack() -> list[Frame]:
    return frames.walk(main_frame())


def main_frame() -> FrameType | None:
    """The innermost frame, other than a wrapper that is there only because the step is timed."""
    frame = current_frames().get(threading.main_thread().ident or 0)
    return frame.f_back if frame and frame.f_code.co_filename == frames.TIMING_HOOKS else frame


def current_frames() -> Mapping[int, FrameType]:
    """Each thread's innermost frame."""
    return _without_gc(sys._current_frames)


def main_exception() -> BaseException | None:
    """The exception whose `except` block, `finally` block or `__exit__` is running.

    Do not keep it: it holds the script's frames, and so their tensors.
    """
    found = _without_gc(sys._current_exceptions).get(threading.main_thread().ident or 0)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None


def _without_gc(by_thread: Callable[[], Mapping[int, Any]]) -> Mapping[int, Any]:
    """Calls the function with the garbage collector paused, where that is needed."""
    # Before Python 3.12, a collection that starts inside this call can deadlock the interpreter.
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        return by_thread()
    finally:
        if must_pause:
            gc.enable()
