"""Whether what is written to a folder in a pod outlives that pod."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rankwise.machine.limits import read

_IN_MEMORY = ("tmpfs", "ramfs")
# The kubelet keeps each emptyDir in a folder of this name, and mounts a `subPath` from below it.
_EMPTY_DIR = "/kubernetes.io~empty-dir/"


@dataclass(frozen=True)
class _Mount:
    root: str  # the folder of the file system that is mounted
    point: str
    kind: str

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.point.rstrip('/')}/")


def dies_with_pod(path: str | os.PathLike[str], root: Path = Path("/")) -> bool:
    """Whether a path is in the container's own files, an emptyDir or memory. False if unknown.

    The path need not exist. The answer means something only inside a pod.
    """
    real = os.path.realpath(path)
    holder = None
    # A mount hides all earlier ones at or below its point, so the last that holds the path counts.
    for mount in _mounts(read(root / "proc/self/mountinfo")):
        if mount.holds(real) and (mount.point != "/" or not holder):
            holder = mount
    if not holder:
        return False
    return holder.point == "/" or holder.kind in _IN_MEMORY or _EMPTY_DIR in holder.root


def mount_points() -> set[str]:
    """Empty where the system does not say."""
    return {mount.point for mount in _mounts(read(Path("/proc/self/mountinfo")))}


def _mounts(mountinfo: str) -> list[_Mount]:
    found = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .*? - (\S+)", mountinfo, re.MULTILINE)
    return [_Mount(_unescape(root), _unescape(point), kind) for root, point, kind in found]


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), text)
