"""A process that serves PyTorch's store for rank 0, so that the store outlives that rank.

It runs PyTorch's own server, and so must have PyTorch loaded. To cost no second import, it is
forked from rank 0 right after `import torch`, before the script has loaded data or started CUDA. A
standby that did not expect to become rank 0 forks it at its release.
It exits once rank 0 has ended and no rank is connected, or with the attempt's other processes.
"""

import contextlib
import gc
import os
import posix
import signal
import socket
import time
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import ModuleType

from rankwise.probe.connection import OwnedDescriptor
from rankwise.protocol import codec

NAME = "rankwise-store"  # as `ps` shows it
# If it is not listening by then, rank 0 serves the store itself.
_START_SECONDS = 10.0
_POLL_SECONDS = 0.1
_LISTENING, _ALL_JOINED = b"listening\n", b"joined\n"


@dataclass(frozen=True)
class Request:
    """The arguments with which PyTorch would have created the store's server in rank 0."""

    host: str
    port: int
    world_size: int
    timeout_seconds: float
    use_libuv: bool


class StoreHost:
    """Forks the store's process, and is rank 0's handle on it.

    `serve` works only once. The process exits if it is never asked to serve.
    """

    def __init__(self, distributed: ModuleType) -> None:
        self._distributed, self._rank_pid = distributed, os.getpid()
        ours, theirs = socket.socketpair()
        with theirs, warnings.catch_warnings():
            # Python warns about forking with threads, none of which the child needs.
            warnings.simplefilter("ignore")
            if not (child := os.fork()):
                try:
                    # A second fork, so that the script finds no child that it did not start.
                    if not os.fork():
                        self._run(theirs)
                finally:
                    posix._exit(0)  # the probe has wrapped os._exit
        self._descriptor: OwnedDescriptor | None = OwnedDescriptor(ours.detach())
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)

    def dismiss(self) -> None:
        """Makes the process exit without serving."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor:
            descriptor.close()

    def serve(self, request: Request) -> bool:
        """Returns once every rank has connected, as PyTorch does, or False if it cannot serve."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None or not descriptor.is_intact():
            return False
        try:
            with (
                socket.socket(fileno=descriptor.fd) as connection,
                connection.makefile("rb") as answers,
            ):
                connection.settimeout(_START_SECONDS)
                connection.sendall(codec.dumps(request).encode() + b"\n")
                if answers.readline() != _LISTENING:
                    return False
                connection.settimeout(None)
                answer = answers.readline()
        except OSError:
            return False
        if answer and answer != _ALL_JOINED:
            raise self._distributed.DistStoreError(answer.decode(errors="replace"))
        return bool(answer)

    def _run(self, connection: socket.socket) -> None:
        """The main function of the forked process."""
        _detach_from_script(connection.fileno())
        connection.setblocking(True)
        request = codec.loads(Request, connection.makefile("rb").readline())
        # A fork of a standby has inherited its high OOM score, so take the rank's current one.
        with contextlib.suppress(OSError):
            score = Path(f"/proc/{self._rank_pid}/oom_score_adj").read_text()
            Path("/proc/self/oom_score_adj").write_text(score)
        server = self._start_server(request, world_size=None)
        connection.sendall(_LISTENING)
        try:
            # This shares the server that is running, and waits for the other ranks to connect.
            self._start_server(request, request.world_size)
        except self._distributed.DistStoreError as error:
            connection.sendall(str(error).partition("\n")[0].encode())
            return
        connection.sendall(_ALL_JOINED)
        # Exiting afterwards frees the port for whatever the command runs next.
        while server and (_is_running(self._rank_pid) or _has_clients(request.port)):
            time.sleep(_POLL_SECONDS)

    def _start_server(self, request: Request, world_size: int | None) -> object:
        timeout = timedelta(seconds=request.timeout_seconds)
        return self._distributed.TCPStore(
            *(request.host, request.port, world_size, True, timeout),
            multi_tenant=True,
            use_libuv=request.use_libuv,
        )


def _has_clients(port: int) -> bool:
    """Whether any client is connected, apart from the server object's connection to itself."""
    accepted = 0
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it is no socket, or one that only listens
            borrowed = socket.socket(fileno=fd)
            try:
                accepted += borrowed.getsockname()[1:2] == (port,) and bool(borrowed.getpeername())
            finally:
                borrowed.detach()
        if accepted > 1:
            return True
    return False


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _detach_from_script(kept: int) -> None:
    """Drops the script's descriptors and signal handlers, which the fork has copied."""
    socket.setdefaulttimeout(None)  # or `_has_clients` would change the sockets' blocking mode
    gc.disable()  # a collection would copy the shared pages, and could close reused descriptors
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the ranks' handlers may need the store
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/dev/fd")):
        if fd not in (kept, nothing):
            os.dup2(nothing, fd)
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(NAME)
