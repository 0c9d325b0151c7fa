"""A job's agents as processes of this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from rankwise import console
from rankwise.agent.process import process_tree
from rankwise.agent.process.process_tree import ProcessTree
from rankwise.protocol.config import WORKER_FILE, Variable
from rankwise_cli.local.kubelet import expand
from rankwise_operator.plan.template import AGENT_FLAGS


class Agents:
    """Holds a local job's agent processes, and the threads that relay their output.

    Each agent has a session of its own, so that Ctrl-C reaches only the CLI, which then stops the
    ranks in order. The supervisor calls `start` for each pod, and must call `close` at the end.
    """

    def __init__(self, on_exit: Callable[[], None], on_line: Callable[[int, str], None]) -> None:
        """`on_line` gets each line of output with its stream's number, from several threads."""
        self._on_line = on_line
        process_tree.adopt_orphans()
        self._loop, self._on_exit = asyncio.get_running_loop(), on_exit
        self._agents: list[subprocess.Popen[bytes]] = []
        self._threads: list[threading.Thread] = []
        # Only this process holds the writing end, so agents see it close however the CLI dies.
        self._parent_pipe, self._writing_end = os.pipe()
        self._is_stopping = False

    @property
    def exit_codes(self) -> Sequence[int | None]:
        return [agent.returncode for agent in self._agents]

    def start(
        self, entrypoint: Sequence[str], env: Mapping[str, str], listener: socket.socket | None
    ) -> subprocess.Popen[bytes]:
        shared = {Variable.PARENT_PIPE: self._parent_pipe}
        if listener:
            shared[Variable.LISTENER] = listener.fileno()
        agent = subprocess.Popen(
            [
                *(expand(word, env) for word in entrypoint),
                sys.executable,
                *AGENT_FLAGS,
                Path(env[Variable.CONFIG], WORKER_FILE),
            ],
            env={**env, **{name.value: str(number) for name, number in shared.items()}},
            pass_fds=list(shared.values()),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._agents.append(agent)
        self._threads += [
            threading.Thread(target=self._relay, args=(agent.stdout, console.STDOUT), daemon=True),
            threading.Thread(target=self._relay, args=(agent.stderr, console.STDERR), daemon=True),
            threading.Thread(target=self._wait, args=(agent,)),
        ]
        for thread in self._threads[-3:]:
            thread.start()
        return agent

    def stop(self) -> None:
        """Asks the agents to stop, by closing their pipe. An entrypoint might swallow a signal."""
        if not self._is_stopping:
            self._is_stopping = True
            os.close(self._writing_end)

    def send(self, number: int) -> None:
        """Sends a signal to each agent that is still running."""
        for agent in self._agents:
            if agent.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(agent.pid, number)

    def kill_orphans(self) -> bool:
        """Kills the processes that exited agents have left. Returns whether there were any."""
        if sys.platform != "linux":  # orphans go to init there
            return False
        tree, live = ProcessTree(), {one.pid for one in self._agents if one.returncode is None}
        # A live agent adopts its own orphans, but those of its entrypoint come here.
        orphans = [child for child in tree.children(os.getpid()) if child.session not in live]
        for orphan in orphans:
            process_tree.send(signal.SIGKILL, tree.family(orphan.pid))
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan.pid, os.WNOHANG)
        return bool(orphans)

    def close(self, output_timeout: float | None) -> None:
        """Kills what is left, such as a killed agent's ranks, and writes the last output.

        `output_timeout` bounds the wait for a reader of that output.
        """
        self.send(signal.SIGKILL)
        for agent in self._agents:
            agent.wait()
        while sys.platform == "linux" and (left := list(ProcessTree().family(os.getpid()))[1:]):
            process_tree.send(signal.SIGKILL, left)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            time.sleep(0.01)
        for thread in self._threads:
            thread.join(output_timeout)

    def _wait(self, agent: subprocess.Popen[bytes]) -> None:
        agent.wait()
        self._loop.call_soon_threadsafe(self._on_exit)

    def _relay(self, source: IO[bytes], stream: int) -> None:
        """Passes output on one line at a time, so that two nodes' lines never mix."""
        with source:
            for line in source:
                self._on_line(stream, line.decode(errors="replace"))
