"""The probe's few calls into CUDA."""

import _thread
import contextlib
import os
import sys
import threading
import time

# A working GPU completes an event on an idle stream within microseconds.
_TIMEOUT_SECONDS = 0.5


def select_for_this_thread() -> None:
    """Selects the rank's GPU, or a CUDA call from this thread would make a context on GPU 0."""
    is_main = threading.get_ident() == threading.main_thread().ident
    if not is_main and (used := _devices_in_use()):
        sys.modules["torch.cuda"].set_device(used[-1])


def is_stuck() -> bool:
    """Whether the GPU fails to run an idle stream, which one that only waits for a peer still can.

    This takes a stream from the script's pool, so it is only for an attempt that has failed.
    """
    # With one queue to the GPU, as Megatron asks for, no stream gets past a waiting collective.
    if not _devices_in_use() or os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        return False
    has_answered = threading.Event()

    def test() -> None:
        with contextlib.suppress(Exception):  # an error is an answer, so the GPU is not stuck
            select_for_this_thread()
            cuda = sys.modules["torch.cuda"]
            # With timing, since only the GPU itself can then complete it.
            event = cuda.Stream(priority=-1).record_event(cuda.Event(enable_timing=True))
            while not event.query() and time.monotonic() < deadline + _TIMEOUT_SECONDS:
                time.sleep(0.005)
        has_answered.set()

    deadline = time.monotonic() + _TIMEOUT_SECONDS
    _thread.start_new_thread(test, ())  # since any call into a stuck driver may block
    return not has_answered.wait(_TIMEOUT_SECONDS)


def _devices_in_use() -> list[int]:
    cuda = sys.modules.get("torch.cuda")
    if not cuda or not cuda.is_initialized():
        return []
    has_context = sys.modules["torch._C"]._cuda_hasPrimaryContext
    return [device for device in range(cuda.device_count()) if has_context(device)]
