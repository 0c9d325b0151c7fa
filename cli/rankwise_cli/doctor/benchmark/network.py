"""Finds the transports that NCCL chose, from its own log, and the RDMA devices beside them."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from .records import Network

RELAY_SECONDS = 0.5
# NCCL logs each connection as it makes it, in src/transport/{p2p,shm,net,coll_net}.cc.
_CONNECTION = re.compile(
    r" via (?:(?P<local>P2P/MNNVL|P2P|SHM)"
    r"|(?P<network>(?:COLL)?NET/[^/\n]+)/\d+(?:\(\d+\))?(?P<gpu_direct>/GDRDMA)?)"
)


class NcclLog:
    """NCCL's log for this process, in a file without a name, which no crash can leave behind.

    NCCL reads its variables once, so enter this before the first collective. A thread copies
    NCCL's warnings to stderr meanwhile, since they may be all that explains a hang.
    """

    def __enter__(self) -> "NcclLog":
        self._file = tempfile.TemporaryFile()
        os.environ["NCCL_DEBUG"] = "INFO"
        os.environ["NCCL_DEBUG_SUBSYS"] = "INIT"
        os.environ["NCCL_DEBUG_FILE"] = f"/proc/self/fd/{self._file.fileno()}"
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._relay_warnings, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()
        self._file.close()

    def text(self) -> str:
        return self._read_from(0).decode(errors="replace")

    def _read_from(self, offset: int) -> bytes:
        descriptor = self._file.fileno()
        return os.pread(descriptor, max(os.fstat(descriptor).st_size - offset, 0), offset)

    def _relay_warnings(self) -> None:
        offset, is_last = 0, False
        while not is_last:
            is_last = self._is_over.wait(RELAY_SECONDS)
            lines, newline, _ = self._read_from(offset).rpartition(b"\n")
            offset += len(lines) + len(newline)
            for warning in re.findall("NCCL WARN .*", lines.decode(errors="replace")):
                print(warning, file=sys.stderr, flush=True)


def transports(log: str) -> tuple[str, ...]:
    """Such as P2P, SHM, NET/Socket and NET/IB/GDRDMA."""
    found = {
        match["local"] or match["network"] + (match["gpu_direct"] or "")
        for match in _CONNECTION.finditer(log)
    }
    return tuple(sorted(found))


def describe(rank: int, log: str, env: Mapping[str, str], root: Path = Path("/")) -> Network:
    disabling = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "socket"}
    settings = [
        f"{name}={env[name]}"
        for name, value in disabling.items()
        if env.get(name, "").lower() == value
    ]
    return Network(
        rank,
        transports(log),
        machine_rdma=tuple(sorted(path.name for path in root.glob("sys/class/infiniband/*"))),
        pod_has_rdma=any(root.glob("dev/infiniband/uverbs*")),
        rdma_disabled_by=settings[0] if settings else None,
    )
