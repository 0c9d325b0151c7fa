"""How a rank reaches PyTorch's store, the key-value server through which ranks find each other."""

import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from types import ModuleType
from typing import Any

from rankwise.library.topology import whole_number
from rankwise.probe.groups import JoinedGroups
from rankwise.probe.store_host import Request, StoreHost

_POLL_SECONDS = 0.005
_DIALS_PER_SECOND = 5000  # by all of a large job's ranks together
_MAX_SECONDS = 10.0  # after this, PyTorch's own backoff hardly matters


class StoreHook:
    """Wraps the function in which PyTorch creates its store, for `env://` and `tcp://` alike.

    The probe installs it. Left alone, rank 0 would serve the store, which would then end when that
    rank exits. On the job's own port a separate process serves it instead, for as long as any rank
    uses it. Any other port is left to PyTorch.
    """

    def __init__(self, joined_groups: JoinedGroups) -> None:
        self._port: str | None = None  # MASTER_PORT, before the script can change it
        # Until `begin` a copy, since reading RANK inside an import would tie a standby to it.
        self._env: Mapping[str, str] = dict(os.environ)
        self._joined_groups = joined_groups
        self._torch: ModuleType | None = None
        self._host: StoreHost | None = None

    def begin(self) -> None:
        """Called before the script runs. A standby may be another rank now than it expected."""
        self._port, self._env = os.environ.get("MASTER_PORT"), os.environ
        if self._torch:
            self.prepare_host(self._torch)

    def prepare_host(self, torch: ModuleType) -> None:
        """Forks the store's process if this is rank 0. Called right after `import torch`."""
        self._torch, has_peers = torch, (whole_number(self._env, "WORLD_SIZE") or 1) > 1
        if self._env.get("RANK") == "0" and has_peers and _is_hosted_by_rank_0():
            self._host = self._host or StoreHost(torch.distributed)
        elif self._host:
            self._host.dismiss()

    def hook_into(self, module: Any) -> None:
        create = module._create_c10d_store

        @functools.wraps(create)
        def create_store(*args: Any, **options: Any) -> Any:
            if len(args) < 5:  # PyTorch itself passes these by position
                return create(*args, **options)
            host, port, rank, world_size, timeout = args[:5]
            if rank != 0:
                _await_store(host, port, world_size, timeout)
            if str(port) != self._port or world_size < 2 or not _is_hosted_by_rank_0():
                return create(*args, **options)
            use_libuv = options.get("use_libuv", all(args[5:6]))
            request = Request(host, port, world_size, timeout.total_seconds(), use_libuv)
            if rank == 0 and self._ensure_served(request):
                store = module.TCPStore(host, port, None, False, timeout)
            else:
                store = create(*args, **options)
            return self._for_this_world(store, rank, world_size)

        module._create_c10d_store = create_store

    def _ensure_served(self, request: Request) -> bool:
        """Has the store's process serve, unless it already does. False if rank 0 must serve."""
        with contextlib.suppress(OSError):
            if _listens(request.host, request.port):
                return True
        if self._host is None or not self._host.serve(request):
            return False
        _connect_in_place_of_serving(sys.modules["torch.distributed"].TCPStore, request.port)
        return True

    def _for_this_world(self, store: Any, rank: int, world_size: int) -> Any:
        """Gives each later `init_process_group` a key prefix, so that it finds no stale keys.

        That includes a call by a later program of the same rank.
        """
        number = store.add(f"rankwise/joins/{world_size}/{rank}", 1)
        first_size = store.compare_set("rankwise/first-world", "", str(world_size)).decode()
        self._joined_groups.world_number = number
        if (number, first_size) == (1, str(world_size)):
            return store  # as a rank without a probe sees it
        prefix = f"rankwise/world/{world_size}/{number}"
        return sys.modules["torch.distributed"].PrefixStore(prefix, store)


def _is_hosted_by_rank_0() -> bool:
    """False under `launch: PerNode`, where torchrun's own agent serves the store."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "False"


def _connect_in_place_of_serving(store_class: Any, served_port: int) -> None:
    """Makes a `TCPStore` that the script creates as a server on the job's port a client.

    In plain PyTorch it would share rank 0's server. With the port in another process, it could not
    bind.
    """
    initialise = store_class.__init__

    def __init__(store: Any, *args: Any, **options: Any) -> None:
        named = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False))
        if (named | options).get("port") == served_port and (named | options).get("is_master"):
            if "is_master" in named:
                args = (*args[:3], False, *args[4:])
            else:
                options["is_master"] = False
        initialise(store, *args, **options)

    store_class.__init__ = __init__


def _await_store(host: str, port: int, world_size: int, timeout: timedelta) -> None:
    """Waits for the store to listen, since PyTorch's own backoff would cost up to a second."""
    deadline = time.monotonic() + min(_MAX_SECONDS, timeout.total_seconds() / 10)
    with contextlib.suppress(Exception):  # PyTorch itself says what is wrong with the address
        while time.monotonic() < deadline and not _listens(host, port):
            time.sleep(max(_POLL_SECONDS, world_size / _DIALS_PER_SECOND))


def _listens(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except ConnectionRefusedError:
        return False
    return True
