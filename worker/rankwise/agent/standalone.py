"""`rankwise-worker` started by hand, in torchrun's place."""

import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from rankwise.agent.settings import Settings
from rankwise.console import log
from rankwise.errors import SetupError
from rankwise.launchers import torchrun
from rankwise.launchers.torchrun import Torchrun
from rankwise.library.topology import DEFAULT_PORT
from rankwise.machine.gpus import take_inventory, visible
from rankwise.protocol.config import LOOPBACK, JobConfig, Variable
from rankwise.protocol.history import Policy
from rankwise.protocol.identity import NodePosition

USAGE = f"""\
usage: rankwise-worker [FLAGS] (SCRIPT.py | -m MODULE | PROGRAM) [ARGUMENTS]

Runs one node of a job on a plain machine, with torchrun's flags. Start it once on each machine.

  --nnodes N                how many machines (or NNODES; default 1)
  --node-rank N             which one this is, from 0 (or NODE_RANK)
  --nproc-per-node N|gpu    how many ranks it runs (or NPROC_PER_NODE; default 1)
  --master-addr HOST        node 0's address (or MASTER_ADDR, or --rdzv-endpoint HOST:PORT)
  --master-port PORT        a free port there (or MASTER_PORT; default {DEFAULT_PORT})
  --max-restarts N          how often to restart after a failure (default 0)
  --local-ranks-filter 0,1  whose output to show
  --help, --version

Set {Variable.TOKEN} to the same secret on every machine, so that nobody else can join."""

# As long as torchrun waits for its store.
COORDINATOR_TIMEOUT_SECONDS = 900
# Where a flag's value comes from if it is not given, after torchrun's own PET_ variable.
_VARIABLES = {
    "nnodes": "NNODES",
    "node-rank": "NODE_RANK",
    "nproc-per-node": "NPROC_PER_NODE",
    "master-addr": "MASTER_ADDR",
    "master-port": "MASTER_PORT",
    "rdzv-endpoint": "",
    "rdzv-id": "",
    "max-restarts": "",
}
_AMD_GPU_DEVICE = "/dev/kfd"
# These flags are passed on in the command, from which the agent reads them for each attempt.
_FOR_RANKS = ("role", "local-ranks-filter")


def standalone(arguments: Sequence[str], env: Mapping[str, str], home: Path) -> Settings:
    """The settings that torchrun's flags and variables amount to."""
    given = _read_arguments(arguments, env)
    position, run_id = _position(given, env), given.flags.get("rdzv-id", "none")
    host, port, token = LOOPBACK, 0, secrets.token_hex()
    if position.nodes > 1:
        host, port = _coordinator(given)
        if not (token := env.get(Variable.TOKEN, "")):
            log(f"warning: {Variable.TOKEN} is not set, so whoever reaches node 0 can join the job")
    given.shown_ranks()  # raises now, and not at the first attempt, if the filter is malformed
    flags = [f"--{flag}={given.flags[flag]}" for flag in _FOR_RANKS if flag in given.flags]
    command = ("torchrun", *flags, "--no-python", "--", *given.rank_command(env))
    return Settings(
        JobConfig(command, run_id),
        position,
        token or run_id,
        host,
        port,
        home,
        Policy(max_restarts=given.number("max-restarts") or 0),
        coordinator_timeout=COORDINATOR_TIMEOUT_SECONDS,
    )


def _read_arguments(arguments: Sequence[str], env: Mapping[str, str]) -> Torchrun:
    """The command line, with each flag that it lacks taken from the environment."""
    flags, target = torchrun.parse(arguments)
    if inner := torchrun.unwrap(target):  # an image's CMD that was written for torchrun
        flags, target = flags | inner.flags, inner.target
    elif not target[0].endswith(".py") and not flags.keys() & {"module", "run-path"}:
        flags["no-python"] = ""
    for flag, variable in _VARIABLES.items():
        if value := env.get(f"PET_{flag.upper().replace('-', '_')}") or env.get(variable):
            flags.setdefault(flag, value)
    if inner:
        return Torchrun(flags, target, inner.program, inner.python)
    return Torchrun(flags, target, python=(sys.executable,))


def _position(given: Torchrun, env: Mapping[str, str]) -> NodePosition:
    sizes = range(1, 2) if "standalone" in given.flags or given.nodes is None else given.nodes
    if len(sizes) != 1 or sizes[0] < 1:
        raise SetupError(f"--nnodes is {given.flags['nnodes']!r}; give one number, from 1")
    nodes, node = sizes[0], 0 if "standalone" in given.flags else given.number("node-rank")
    if node is None and nodes > 1:
        raise SetupError(f"with {nodes} nodes, give each its own --node-rank, from 0")
    if (node or 0) >= nodes:
        raise SetupError(f"--node-rank is {node}, but must be below --nnodes, which is {nodes}")
    return NodePosition(
        node or 0, nodes, given.procs or _procs(given.flags.get("nproc-per-node"), env)
    )


def _procs(flag: str | None, env: Mapping[str, str]) -> int:
    """The number of ranks for a --nproc-per-node that is a word, such as "gpu", or is missing."""
    if flag in ("auto", "gpu"):
        inventory = take_inventory(env)
        if gpus := len(visible(inventory.gpus or (), env)):
            return gpus
        may_have_gpus = inventory.gpus is None and (
            inventory.error_text or Path(_AMD_GPU_DEVICE).exists()
        )
        if flag == "gpu" or may_have_gpus:
            raise SetupError(
                f"--nproc-per-node is {flag}, but nvidia-smi shows none; give a number"
            )
    return (os.cpu_count() or 1) if flag in ("auto", "cpu") else 1


def _coordinator(given: Torchrun) -> tuple[str, int]:
    host, port = given.flags.get("master-addr"), given.number("master-port")
    if endpoint := given.flags.get("rdzv-endpoint"):
        try:
            parts = urlsplit(f"//{endpoint}")
            host, port = parts.hostname, parts.port
        except ValueError:
            raise SetupError(f"--rdzv-endpoint is {endpoint!r}, but must be HOST:PORT") from None
    if not host:
        raise SetupError("with several nodes, set --master-addr to node 0's address")
    if port is not None and not 0 < port < 65536:
        raise SetupError(f"the port is {port}, but must be from 1 to 65535")
    return host.strip("[]"), port or DEFAULT_PORT
