"""Watches the command from outside under `launch: PerNode`, until one of its ranks is seen."""

import contextlib
import math
import os
from collections.abc import Mapping

from rankwise import startup
from rankwise.agent.process.process_tree import Process, ProcessTree
from rankwise.console import log
from rankwise.errors import SetupError
from rankwise.launchers import torchrun
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.text import count, one_line

_CHECK_SECONDS = 2.0
_NAME_BYTES = 60
_OUT_OF_REACH = (
    "Rankwise cannot correct that, since the script replaces PYTHONPATH; add to that variable "
    "instead, or remove the flag"
)


class LauncherCheck:
    """Finds out what the command is running, and whether that can ever start the job's ranks.

    A torchrun is normally corrected from inside, by `launchers/rendezvous.py`. This is for one
    that runs without Rankwise's `sitecustomize`, and would wait in vain for the other nodes.
    """

    def __init__(self, position: NodePosition, has_original_size: bool) -> None:
        self._has_original_size, self._has_warned_of_size = has_original_size, False
        self.program: str | None = None  # the name alone, since arguments may hold secrets
        self._position, self._checked_at, self._has_warned = position, -math.inf, False

    def check(self, pid: int, now: float) -> Verdict | None:
        """Returns a verdict if the command, whose pid this is, can never start its ranks."""
        if now - self._checked_at < _CHECK_SECONDS:
            return None
        self._checked_at, family = now, list(ProcessTree().family(pid))
        working = [process for process in family if process.is_python] or family
        self.program = one_line(_name(working[-1]), _NAME_BYTES) if working else None
        for process in family:
            if process.is_python and (problem := self._problem_with(process)):
                return Verdict(Cause.SETUP, f"{problem}. {_OUT_OF_REACH}")
        return None

    def _problem_with(self, process: Process) -> str | None:
        env = dict(variable.partition("=")[::2] for variable in process.environment)
        if not env or startup.FOLDER in env.get("PYTHONPATH", "") or "LOCAL_RANK" in env:
            return None
        with contextlib.suppress(SetupError):  # torchrun itself will say what is wrong
            if launch := torchrun.in_process(process.command, env):
                if not self._has_warned:
                    self._has_warned = True
                    log(
                        "warning: torchrun runs with PYTHONPATH replaced, so its flags are not "
                        "corrected and its ranks are not watched; add to that variable instead"
                    )
                return self._problem_with_flags(launch, env)
        return None

    def _problem_with_flags(self, launch: torchrun.Torchrun, env: Mapping[str, str]) -> str | None:
        """A size that the job may get back to is no reason to fail it."""
        sizes, nodes = launch.nodes, self._position.nodes
        if self._has_original_size or not sizes or nodes in sizes or sizes == range(1, 2):
            return reason_never_to_start(launch, self._position, env)
        if not self._has_warned_of_size:
            self._has_warned_of_size = True
            log(
                f"warning: torchrun has --nnodes={launch.flags['nnodes']}, and so cannot start "
                f"while the job has {count(nodes, 'node')}. {_OUT_OF_REACH}"
            )
        return None


def reason_never_to_start(
    launch: torchrun.Torchrun, position: NodePosition, env: Mapping[str, str]
) -> str | None:
    """Why this torchrun will wait for nodes that cannot come, if that is certain."""
    flags, sizes = launch.flags, launch.nodes
    if not sizes or sizes.start == 1:
        return None
    if sizes.start > position.nodes:
        nodes = count(position.nodes, "node")
        return f"torchrun has --nnodes={flags['nnodes']}, but the job has {nodes}"
    if "standalone" in flags:
        return "torchrun has --standalone, so it cannot meet the other nodes"
    is_static = flags.get("rdzv-backend", "static") == "static"
    flag = "master-addr" if is_static and not flags.get("rdzv-endpoint") else "rdzv-endpoint"
    host, port = torchrun.split_endpoint(flags.get(flag, ""))
    # On node 0 loopback is right, and in local mode it is so on every node.
    is_remote = position.node != 0 and not torchrun.is_loopback(env.get("PET_MASTER_ADDR", ""))
    if port == "0" or (is_remote and torchrun.is_loopback(host)):
        return f"torchrun has --{flag}={flags.get(flag, '')}, so it cannot meet the other nodes"
    if is_static and position.node != 0 and launch.number("node-rank") == 0:
        return f"torchrun has --node-rank=0 on node {position.node}"
    return None


def _name(process: Process) -> str:
    """The name of a program, or of the script or module that an interpreter runs."""
    words = process.command or [process.name]
    target = words[torchrun.python_target(words) or 0 :] or words
    if target[0] == "-m" and target[1:]:
        return target[1]
    return os.path.basename(words[0] if target[0].startswith("-") else target[0])
