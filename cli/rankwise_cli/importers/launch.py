"""Kubeflow runs a command once in each pod. This finds a launch with the same processes."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.errors import SetupError
from rankwise.launchers import torchrun
from rankwise_cli.importers.draft import Draft

_SHELLS = ("sh", "bash", "zsh", "dash")
# Or what may hide one.
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate[ .-](commands\.)?launch"
    r"|(?<![-\w/=])deepspeed\s|mpirun|\.sh\b|PET_"
)
_VALUE = r"""[=\s]+["']?([^\s"']+)"""
_PER_NODE = re.compile(rf"--(?:nproc[-_]per[-_]node|num_gpus){_VALUE}")
_IN_ALL = re.compile(rf"--num[-_]processes{_VALUE}")
# The spec says these now.
_PLACING = re.compile("nnodes|nproc-per-node|node-rank|master-.*|rdzv-.*|standalone|local-addr")
_SHARED = ("NNODES", "NPROC_PER_NODE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Habits:
    """What the other operator would have told each pod."""

    procs: int | None  # if it is a number
    procs_on_cpu: int | None = None  # what `auto` comes to without GPUs, if that is known
    variables: Mapping[str, str] = field(
        default_factory=dict
    )  # those that mean something else here


def set_command(draft: Draft, words: list[str], habits: Habits) -> None:
    spec, env = draft.spec, {it["name"]: it.get("value") or "" for it in draft.spec.get("env", [])}
    aliases = {f"PET_{it}": f"$({it})" for it in _SHARED} | dict(habits.variables)
    original, words = words, [_respell(word, aliases, env) for word in words]
    settings = [f"{name}={value}" for name, value in habits.variables.items()]
    text, gpus, wrapper = " ".join(words), spec.get("gpusPerNode", 0), None
    with contextlib.suppress(SetupError):  # then torchrun itself has to run
        wrapper = torchrun.unwrap(words)
    if wrapper:
        said = _number(wrapper.flags.get("nproc-per-node", ""), env)
        procs = said or habits.procs or gpus or _on_cpu(draft, habits)
        spec["command"] = _without_placing(draft, wrapper, env)
    elif "RANK" in habits.variables and (habits.procs or 1) == 1 and _is_one_process(original):
        procs, spec["command"] = 1, words  # its RANK and WORLD_SIZE are the same here
        if gpus > 1:
            draft.notes.append(
                f"each node runs one process with its {gpus} GPUs, as before; if that starts more, "
                f"set procsPerNode to {gpus}, and for mp.spawn also launch: PerNode, with "
                f"`env {' '.join(settings)}` in front of the command"
            )
    else:
        spec |= {"launch": "PerNode", "command": ["env", *settings, *words] if settings else words}
        procs = _stated(text, env, spec["nodes"]) or habits.procs or 0
        if not procs:
            procs = gpus or habits.procs_on_cpu or 1
            draft.notes.append(
                f"procsPerNode is taken to be {procs}; it must be how many ranks the command starts"
            )
    spec["procsPerNode"] = None if procs == (gpus or 1) else procs


def _respell(word: str, aliases: Mapping[str, str], env: Mapping[str, str]) -> str:
    """Kubernetes reads every $$ as $, and Rankwise only before a variable that is set."""

    def substitute(match: re.Match[str]) -> str:
        escaped, name = match["escaped"], match["name"]
        if name:
            return aliases.get(name, match[0])
        return match[0] if escaped in {*env, *aliases, *_SHARED} else match[0][1:]

    return re.sub(r"\$\$(\((?P<escaped>[\w.-]+)\))?|\$\((?P<name>[\w.-]+)\)", substitute, word)


def _is_one_process(words: list[str]) -> bool:
    if torchrun.python_target(words):
        return not _LAUNCHER.search(" ".join(words[:4])) or "-c" in words[:3]
    text = " ".join(words[1:])
    return Path(words[0]).name in _SHELLS and "python" in text and not _LAUNCHER.search(text)


def _number(text: str, env: Mapping[str, str]) -> int | None:
    if variable := re.fullmatch(r"\$[({]?(\w+)[)}]?", text):
        text = env.get(variable[1], "")
    return int(text) if re.fullmatch(r"\d{1,9}", text) else None


def _stated(text: str, env: Mapping[str, str], nodes: int) -> int | None:
    """How many ranks the command itself asks for on a node."""
    if values := _PER_NODE.findall(text):  # any but the largest would only prepare something
        return max(filter(None, (_number(it, env) for it in values)), default=None)
    if (match := _IN_ALL.search(text)) and (in_all := _number(match[1], env)):
        return in_all // nodes
    return _number("$NPROC_PER_NODE", env)


def _on_cpu(draft: Draft, habits: Habits) -> int:
    if not habits.procs_on_cpu:
        draft.notes.append("torchrun would start a rank for each CPU core; procsPerNode is 1")
    return habits.procs_on_cpu or 1


def _without_placing(draft: Draft, wrapper: torchrun.Torchrun, env: Mapping[str, str]) -> list[str]:
    flags, nodes = wrapper.flags, draft.spec["nodes"]
    said = 1 if "standalone" in flags else _number(flags.get("nnodes", ""), env)
    if said not in (None, nodes):
        draft.notes.append(
            f"torchrun was told of {said} of the {nodes} nodes; here all train as one"
        )
    kept = [
        f"--{flag}={value}" if value else f"--{flag}"
        for flag, value in flags.items()
        if not _PLACING.fullmatch(flag)
    ]
    start = (
        [*wrapper.python, "-m", "torch.distributed.run"] if wrapper.python else [wrapper.program]
    )
    return [*start, *kept, *wrapper.target]
