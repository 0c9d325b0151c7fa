"""Whether a rank's command can be started ahead of time without any of it running."""

import os
import shlex
import shutil
from collections.abc import Sequence

from rankwise.agent.process.output import Output
from rankwise.agent.process.ranks import Launch
from rankwise.agent.process.reaper import Reaper
from rankwise.launchers.torchrun import python_target
from rankwise.startup import PER_ATTEMPT, REHEARSAL, REHEARSED, STANDBY


async def objection(launch: Launch, reaper: Reaper) -> str | None:
    """The same interpreter, given nothing to run, has to show that it stops for us."""
    if launch.rank is None:
        return "with launch: PerNode, the command starts the ranks itself"
    if used := [it for it in sorted(PER_ATTEMPT) if any(f"$({it})" in w for w in launch.command)]:
        return f"the command has $({used[0]}), which changes with each attempt"
    try:
        if not (python := _interpreter(launch)):
            return f"{launch.command[0]} is not Python or a Python script"
        env, output = launch.env | {STANDBY: REHEARSAL}, Output(launch.label, is_shown=False)
        if await reaper.spawn([*python, "-c", ""], env, launch.folder, output).exit == REHEARSED:
            return None
    except (OSError, ValueError) as error:
        return f"the command cannot be started: {error}"
    return f"{shlex.join(python)} does not run Rankwise's sitecustomize, or is older than 3.10"


def _interpreter(launch: Launch) -> Sequence[str] | None:
    """With its options."""
    command, folder = launch.command, launch.folder or ""
    if start := python_target(command):
        # Options may be run together with what to run, as in -um.
        is_plain = not any(it[-1] in "cm" and it[0] == "-" for it in command[1:start])
        return command[:start] if is_plain else command[:1]
    path = os.pathsep.join(os.path.join(folder, it) for it in os.get_exec_path(launch.env))
    name = os.path.join(folder, command[0]) if os.sep in command[0] else command[0]
    if not (file := shutil.which(name, path=path)):
        return None
    with open(file, "rb") as script:
        first = os.fsdecode(script.readline(4096))
    words = first[2:].split() if first.startswith("#!") else []
    is_env = bool(words[1:]) and os.path.basename(words[0]) == "env"
    return words if words and python_target(words[is_env:]) else None
