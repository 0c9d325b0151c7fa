"""How often the CPU limit has held this container back."""

import re
from pathlib import Path

from rankwise.machine.limits import cgroups, read


class CpuThrottling:
    """Measures how often our cgroup, or one above it, has used up its CPU limit."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._files = [folder / "cpu.stat" for folder, _ in cgroups(root, "cpu")]
        self._counts = list(map(_periods, self._files))

    def share(self) -> float:
        """The share of the scheduler's periods that were throttled since the previous call."""
        before, self._counts = self._counts, list(map(_periods, self._files))
        shares = [
            (throttled - throttled_before) / (periods - periods_before)
            for (periods_before, throttled_before), (periods, throttled) in zip(
                before, self._counts, strict=True
            )
            if periods > periods_before
        ]
        return round(max(shares, default=0.0), 2)


def _periods(file: Path) -> tuple[int, int]:
    """All periods so far, and the throttled ones. Cgroups v1 and v2 name them alike."""
    counts = dict(re.findall(r"^(\w+) (\d+)$", read(file), re.MULTILINE))
    return int(counts.get("nr_periods", 0)), int(counts.get("nr_throttled", 0))
