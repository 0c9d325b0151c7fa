"""What the container, or the machine, allows this process."""

import contextlib
import os
import re
import resource
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_CAP_IPC_LOCK = 14


@dataclass(frozen=True)
class Limits:
    """The limits that matter to training. Sizes are in bytes."""

    cpus: float | None = None  # the cgroup's limit
    shared_memory: int | None = None  # the size of /dev/shm
    locked_memory: int | None = None  # None if unlimited
    has_rdma: bool = False


def read_limits(root: Path = Path("/")) -> Limits:
    """Reads the limits from /proc, /sys and /dev under `root`."""
    shm, cpus = root / "dev/shm", min(_cpu_quotas(root), default=None)
    return Limits(
        cpus=cpus and min(cpus, len(os.sched_getaffinity(0))),
        shared_memory=shutil.disk_usage(shm).total if shm.is_dir() else None,
        locked_memory=_locked_memory(root),
        has_rdma=any(root.glob("dev/infiniband/uverbs*")),
    )


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for memory in our cgroup."""
    for folder, is_v2 in cgroups(root, "memory"):
        text = read(folder / ("memory.events" if is_v2 else "memory.oom_control"))
        if kills := re.search(r"^oom_kill (\d+)", text, re.MULTILINE):
            return int(kills[1])
    return 0


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder, is_v2 in cgroups(root, "cpu"):
        files = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = [word for file in files for word in read(folder / file).split()]
        if words and words[0].isdecimal():
            yield int(words[0]) / int(words[1])


def cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Yields the folder of our cgroup and of each one above it, and whether it is cgroup v2.

    In a container, its own cgroup is at the top of the mount.
    """
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own, is_v2 = Path(path.lstrip("/")), not controllers
        if is_v2 or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("" if is_v2 else controller)
            yield from ((mount / group, is_v2) for group in (own, *own.parents))


def _locked_memory(root: Path) -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = re.search(r"CapEff:\s*(\w+)", read(root / "proc/self/status"))
    is_exempt = capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    return None if is_exempt or limit == resource.RLIM_INFINITY else limit


def read(path: Path) -> str:
    """The file's stripped text, or an empty string if it cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
