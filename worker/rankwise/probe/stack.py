"""The main thread's stack, as seen from any thread."""

import gc
import sys
import threading

from rankwise.diagnosis import frames
from rankwise.diagnosis.frames import Frame


def main_stack() -> list[Frame]:
    # Before Python 3.12, a collection that starts inside this call can deadlock the interpreter.
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        if must_pause:
            gc.enable()
    return frames.walk(innermost)
