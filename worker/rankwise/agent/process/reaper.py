"""Starts children and collects every exit, those of adopted orphans included."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwise import console
from rankwise.agent.process import process_tree
from rankwise.agent.process.output import Output

# Inherited by everything that a child starts, so that even a daemon can be traced back to it.
TAG_VARIABLE = "RANKWISE_FAMILY"
_END_SECONDS = 5.0


@dataclass(frozen=True)
class Child:
    """A process that the agent has started."""

    pid: int
    tag: dict[str, str]  # the variable in its environment that marks its descendants
    output: Output
    exit: "asyncio.Future[int]"  # the exit code, or minus the signal


class Reaper:
    """Starts all the agent's long-running children, and collects exits on SIGCHLD.

    There is one for each agent. It waits for any child at all, as PID 1 must, so no other code in
    this process can rely on getting an exit code from `wait`.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._running: dict[int, tuple[subprocess.Popen[bytes], Child]] = {}
        process_tree.adopt_orphans()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        folder: str | None,
        output: Output,
        descriptors: Sequence[int] = (),
    ) -> Child:
        """Starts a command in a session of its own. It also inherits `descriptors`."""
        tag = {TAG_VARIABLE: secrets.token_hex(8)}
        with output.pipe(console.STDOUT) as stdout, output.pipe(console.STDERR) as stderr:
            process = subprocess.Popen(
                command,
                env={**env, **tag},
                pass_fds=descriptors,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        child = Child(process.pid, tag, output, self._loop.create_future())
        self._running[process.pid] = process, child
        return child

    async def end_all(self) -> None:
        """Kills every child's process group, so that nothing outlives the agent.

        It waits only a few seconds, since a process can be stuck in the kernel.
        """
        for pid in self._running:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        deadline = self._loop.time() + _END_SECONDS
        while self._running and self._loop.time() < deadline:
            await asyncio.sleep(0.005)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self._running:
                    process, child = self._running.pop(pid)
                    process.returncode = os.waitstatus_to_exitcode(status)
                    if not child.exit.cancelled():
                        child.exit.set_result(process.returncode)
