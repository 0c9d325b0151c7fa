"""Finds out whether a rank that was told to stop is blocked in NCCL, and cannot use its grace.

A wait for the GPU is a call into C, during which Python runs no signal handler. So the test is to
send the main thread a signal with a handler of our own, and to see whether that runs.
"""

import contextlib
import signal
import threading
import time
from pathlib import Path
from types import FrameType

from rankwise.library.origins import is_installed
from rankwise.probe.stack import current_frames, main_frame
from rankwise.protocol.samples import BLOCKED_SECONDS

# Less I/O than this is taken for a logging thread's, and not for a checkpoint.
_NEGLIGIBLE_BYTES = 64 * 1024
# Where the threads of thread pools, DataLoaders and progress bars wait for work.
_IDLE_PLACES = {
    ("threading.py", "wait"),
    ("selectors.py", "select"),
    ("socket.py", "accept"),
    ("thread.py", "_worker"),
}


class BlockingTest:
    """Tracks for how long a rank has shown no sign of life.

    The probe's thread calls `is_blocked` repeatedly once the rank has had SIGTERM. When in doubt
    the answer is False, since a rank that counts as blocked may be killed before its grace ends.
    """

    def __init__(self) -> None:
        self._signals_handled = 0
        self._state: object = None  # everything that changes when the rank does something
        self._since = 0.0

    def install(self) -> None:
        """Handles SIGRTMAX, unless the script does. It must be called on the main thread."""
        if signal.getsignal(signal.SIGRTMAX) == signal.SIG_DFL:
            signal.signal(signal.SIGRTMAX, self._count_signal)

    def is_blocked(self, awaits_gpu: bool, progress_key: str) -> bool:
        """Whether the rank waits for the GPU and has done nothing for `BLOCKED_SECONDS`.

        `progress_key` changes with each step and collective.
        """
        frame = main_frame()
        can_tell = awaits_gpu and self._is_installed()
        if not can_tell or not frame or _may_be_saving(frame) or _has_busy_thread():
            self._state = None
            return False
        state = (
            progress_key,
            frame.f_code,
            frame.f_lasti,
            self._signals_handled,
            _io_bytes() // _NEGLIGIBLE_BYTES,
        )
        if state != self._state:
            self._state, self._since = state, time.monotonic()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMAX)
        return time.monotonic() - self._since >= BLOCKED_SECONDS

    def _is_installed(self) -> bool:
        return bool(signal.getsignal(signal.SIGRTMAX) == self._count_signal)

    def _count_signal(self, *_: object) -> None:
        self._signals_handled += 1


def _may_be_saving(frame: FrameType | None) -> bool:
    """Whether the stack is in `torch.save` or in the user's own SIGTERM handler.

    There, a long call into C may be useful work. A framework's handler does not count: Lightning's,
    for one, waits for the GPU.
    """
    if frame and frame.f_code.co_filename.endswith("/torch/distributed/distributed_c10d.py"):
        return False
    handler = signal.getsignal(signal.SIGTERM)
    handler = getattr(handler, "func", handler)  # a functools.partial
    functions = handler, getattr(type(handler), "__call__", None)  # noqa: B004
    codes = [getattr(function, "__code__", None) for function in functions]
    has_users_code = False
    while frame:
        file = frame.f_code.co_filename
        has_users_code |= not is_installed(file)
        if file.endswith("/torch/serialization.py") or (frame.f_code in codes and has_users_code):
            return True
        frame = frame.f_back
    return False


def _has_busy_thread() -> bool:
    """Whether another of the script's threads is at work, as in a background save."""
    innermost = current_frames()
    for thread in threading.enumerate():
        # A dummy stands for a native thread, such as autograd's, which waits for the GPU too.
        if thread is threading.main_thread() or isinstance(thread, threading._DummyThread):
            continue
        code = frame.f_code if (frame := innermost.get(thread.ident or 0)) else None
        if code and (Path(code.co_filename).name, code.co_name) not in _IDLE_PLACES:
            return True
    return False


def _io_bytes() -> int:
    """How much the script's threads have read and written. It grows during a checkpoint."""
    total = 0
    for thread in Path("/proc/self/task").iterdir():
        if thread.name != str(threading.get_native_id()):
            with contextlib.suppress(OSError):
                _, read, _, written, *_ = (thread / "io").read_text().split()
                total += int(read) + int(written)
    return total
