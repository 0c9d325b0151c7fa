"""Asks nvidia-smi for each GPU's use, memory, temperature and throttling."""

import subprocess
import threading
from collections.abc import Mapping, Sequence

from rankwise.machine.gpus import TIMEOUT_SECONDS, Gpu, start_query
from rankwise.protocol.readings import GpuReading

# Newer drivers call the last field `clocks_event_reasons.active`. Only its old name works on all.
_FIELDS = (
    "uuid,utilization.gpu,memory.used,memory.total,temperature.gpu,clocks.sm,clocks.max.sm,"
    "clocks_throttle_reasons.active"
)
# The bits of that field, from nvml.h.
_HEAT = 0x20 | 0x40  # a thermal slowdown, by the driver or by the hardware
_BRAKE = 0x08 | 0x80  # the hardware has at least halved the clock
_CAP = 0x02 | 0x04  # a clock setting, or the power limit
# A healthy GPU at full load is often at its power limit, with a clock somewhat below the highest.
_LOW_CLOCK = 0.65

_querying = threading.Lock()


def read_gpus(
    gpus: Sequence[Gpu], env: Mapping[str, str], timeout: float = TIMEOUT_SECONDS
) -> tuple[GpuReading, ...]:
    """A reading for each of `gpus`, or none at all if nvidia-smi gives none.

    An nvidia-smi that is stuck in the driver cannot be killed. This call then blocks for as long
    as it lives, and other calls return at once, so that such processes do not pile up.
    """
    if not _querying.acquire(blocking=False):
        return ()
    try:
        if not (process := start_query(_FIELDS, "csv,noheader,nounits", env)):
            return ()
        with process:
            try:
                return parse_gpus(process.communicate(timeout=timeout)[0], gpus)
            finally:
                process.kill()
    except (OSError, subprocess.TimeoutExpired):
        return ()
    finally:
        _querying.release()


def parse_gpus(output: str, gpus: Sequence[Gpu]) -> tuple[GpuReading, ...]:
    rows = ([field.strip() for field in line.split(",")] for line in output.splitlines())
    found = {row[0]: _reading(row[1:]) for row in rows if len(row) == len(_FIELDS.split(","))}
    if not any(gpu.uuid in found for gpu in gpus):
        return ()
    return tuple(found.get(gpu.uuid, GpuReading()) for gpu in gpus)


def _reading(fields: Sequence[str]) -> GpuReading:
    percent, used_mib, total_mib, celsius, clock, highest_clock, reasons = map(_number, fields)
    reasons = reasons or 0
    is_hot = bool(reasons & _HEAT)
    is_low = clock and highest_clock and clock < _LOW_CLOCK * highest_clock
    return GpuReading(
        use=None if percent is None else percent / 100,
        memory_bytes=None if used_mib is None else used_mib << 20,
        total_memory_bytes=None if total_mib is None else total_mib << 20,
        celsius=celsius,
        is_throttled=not is_hot and bool(reasons & _BRAKE or (reasons & _CAP and is_low)),
        is_hot=is_hot,
    )


def _number(field: str) -> int | None:
    """None for a value that the GPU does not give, such as `[N/A]` or `[Not Supported]`."""
    try:
        return int(field, 0)
    except ValueError:
        return None
