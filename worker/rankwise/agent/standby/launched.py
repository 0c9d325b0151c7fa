"""Gives warm restarts to the ranks that a launcher starts, under `launch: PerNode`."""

import asyncio
import contextlib
import os
import secrets
import socket
import struct
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rankwise.agent import tasks
from rankwise.agent.monitor.monitor import Monitor
from rankwise.agent.process.process_tree import Process, ProcessTree
from rankwise.agent.process.ranks import Launch, Ranks
from rankwise.agent.standby import inheritance
from rankwise.agent.standby.pool import StandbyPool
from rankwise.agent.standby.standby import StandbyProcess
from rankwise.startup import PER_ATTEMPT, RUN_COLD

_CREDENTIALS = struct.Struct("3i")  # a pid, a user and a group
_NEVER_LAUNCHED = (
    "under launch: PerNode, a pod has no standbys until it has run the launcher itself"
)


class LaunchedRanks:
    """Learns how a launcher starts its ranks, and offers each new one the matching standby.

    Every such rank connects before its script runs; see `warm/proxy.py`. The agent reads its
    command, variables and folder from /proc. Once the ranks step steadily, `next_launches` has
    those for the pool to start standbys from. All this needs Linux.

    A spare has no standbys. Its launch script has yet to run, and may install what ranks import.
    """

    def __init__(self, pool: StandbyPool, monitor: Callable[[], Monitor | None]) -> None:
        """`monitor` returns that of the running attempt."""
        self.address = f"rankwise-{secrets.token_hex(8)}"  # in the abstract namespace
        self.cold_reason = _NEVER_LAUNCHED
        self._pool, self._monitor = pool, monitor
        self._steady: dict[int | None, Launch] = {}  # by local rank
        self._loop = asyncio.get_running_loop()
        self._connections: set[asyncio.Task[None]] = set()
        if sys.platform == "linux":
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(f"\0{self.address}")
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept)

    def next_launches(self, procs: int) -> list[Launch]:
        """How the next attempt's ranks will probably be started, if that is known for all."""
        if monitor := self._monitor():
            if self.cold_reason == _NEVER_LAUNCHED:
                self.cold_reason = "no launcher's ranks had been stepping steadily"
            for launch in monitor.steady_launches():
                env = {name: text for name, text in launch.env.items() if name not in PER_ATTEMPT}
                self._steady[launch.local_rank] = replace(launch, env=env)
        return list(self._steady.values()) if len(self._steady) == procs else []

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            task = tasks.start(self._serve(self._listener.accept()[0]))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

    async def _serve(self, rank: socket.socket) -> None:
        """Any error closes the connection, upon which the rank runs its script itself."""
        with contextlib.suppress(OSError, ValueError, KeyError), rank:
            credentials = rank.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            await self._readable(rank)
            streams = socket.recv_fds(rank, 1, 3)[1]
            try:
                standby = self._answer(rank, _CREDENTIALS.unpack(credentials)[0], streams)
            finally:
                for stream in streams:
                    os.close(stream)
            if standby:
                await self._stand_in(rank, standby)

    def _answer(self, rank: socket.socket, pid: int, streams: list[int]) -> StandbyProcess | None:
        """Releases a standby in place of the process, or else tells it to run cold."""
        monitor = self._monitor()
        if not monitor or not (process := _member_of(monitor.ranks, pid)):
            return None
        launch = _launch_of(process)
        if different := inheritance.difference(pid):
            self.cold_reason = f"the launch script changes the ranks' {different}"
            if self._steady:
                self._steady.clear()
                self._pool.note_cold_start(launch, f"starts cold: {self.cold_reason}")
            return None
        standby = self._pool.release_in_place_of(launch, streams)
        monitor.ranks.add_launched(launch, standby.child if standby else pid)
        if not standby:
            rank.sendall(RUN_COLD)
        return standby

    async def _stand_in(self, proxy: socket.socket, standby: StandbyProcess) -> None:
        """Passes the standby's exit code to its proxy, or kills it if the proxy is killed."""
        hung_up = asyncio.ensure_future(self._readable(proxy))
        try:
            proxy.sendall(b"%d\n" % standby.child.pid)
            ends: list[asyncio.Future[Any]] = [hung_up, standby.child.exit]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if standby.child.exit.done():
                proxy.sendall(b"%d\n" % standby.child.exit.result())
        finally:
            standby.end()
            hung_up.cancel()
            await asyncio.wait([hung_up])

    async def _readable(self, connection: socket.socket) -> None:
        is_readable = asyncio.Event()
        self._loop.add_reader(connection, is_readable.set)
        try:
            await is_readable.wait()
        finally:
            self._loop.remove_reader(connection)


def _member_of(ranks: Ranks, pid: int) -> Process | None:
    """The process, if it descends from the attempt's command and that is not being stopped."""
    tree = ProcessTree()
    members = (process for top in ranks.pids for process in tree.family(top))
    return None if ranks.stopping else next((one for one in members if one.pid == pid), None)


def _launch_of(process: Process) -> Launch:
    env = dict(variable.split("=", 1) for variable in process.environment)
    rank, folder = int(env["RANK"]), os.readlink(f"/proc/{process.pid}/cwd")
    return Launch(
        f"rank {rank}", tuple(process.command), env, folder, rank, local_rank=int(env["LOCAL_RANK"])
    )
