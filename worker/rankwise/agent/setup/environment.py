"""Builds each rank's environment: all that torchrun would set, plus Rankwise's own variables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rankwise import startup
from rankwise.agent.setup.preflight import Inspection
from rankwise.agent.setup.workspace import Workspace
from rankwise.library.ownership import Ownership
from rankwise.machine.network import socket_settings
from rankwise.protocol.config import AutoInit, JobConfig, Variable
from rankwise.protocol.identity import IDENTITY, NodePosition, node_identity
from rankwise.protocol.outputs import JOB_NAME, OUTPUT_DIR
from rankwise.startup import ATTEMPT, AUTO_INIT, FILES, GPUS, PROBE, PROBED, RECORD, REFUSAL_FILE

# Whoever sets one of these wants PyTorch's debug dumps, however long they take.
_DUMP_SETTINGS = frozenset(
    {"TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "TORCH_FR_DUMP_TEMP_FILE"}
)


@dataclass(frozen=True)
class Rendezvous:
    """The settings that change from one attempt to the next, such as the store's address."""

    attempt: int
    max_restarts: int
    host: str
    port: int
    xla_port: int | None = None


def job_variables(job: JobConfig) -> dict[str, str]:
    """The agent takes these into its own environment, from which `prepare` and ranks get them."""
    values = {JOB_NAME: job.name, OUTPUT_DIR: job.output_folder}
    return {name: value for name, value in values.items() if value}


def node_environment(
    position: NodePosition, inherited: Mapping[str, str], workspace: Workspace
) -> dict[str, str]:
    """The environment in which `prepare` runs, and from which the ranks' is derived.

    Inherited variables that Rankwise sets itself are dropped, so that none has a stale value.
    """
    for_ranks = {ATTEMPT, AUTO_INIT, FILES, GPUS, PROBE, PROBED, RECORD, REFUSAL_FILE}
    for_ranks |= {startup.CHECKPOINT, startup.SAVES, startup.SNAPSHOTS, startup.DATA_VERSION}
    reserved = IDENTITY | set(Variable) | for_ranks | {startup.LAUNCHER, startup.PROXY}
    kept = {name: value for name, value in inherited.items() if name not in reserved}
    return kept | node_identity(position) | ({FILES: workspace.files} if workspace.files else {})


def tuning(position: NodePosition, inspection: Inspection, address: str | None) -> dict[str, str]:
    """Default variables that suit this node. The user's own values override them."""
    env, cpus = inspection.env, inspection.limits.cpus
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "PYTHONUNBUFFERED": "1",  # torchrun passes -u, which would not reach behind a shell
        **socket_settings(address, env),
    }
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in env:  # the older name of TORCH_FR_BUFFER_SIZE
        defaults["TORCH_FR_BUFFER_SIZE"] = "2000"
    # After a collective's timeout, PyTorch sleeps four times this long for ranks to write their
    # debug dumps, which by default idles the GPUs for a minute.
    if _DUMP_SETTINGS.isdisjoint(env):
        defaults["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "1000"
    # Libraries count the machine's cores, however few of them the container may use.
    if cpus or position.procs_per_node > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, int((cpus or 0) / position.procs_per_node)))
    if inspection.gpus is not None:
        defaults[GPUS] = str(len(inspection.gpus))
    return defaults


def for_rank(
    job: JobConfig,
    position: NodePosition,
    local_rank: int,
    rendezvous: Rendezvous,
    shared: Mapping[str, str],
    scratch: Path,
) -> dict[str, str]:
    """One rank's environment: `shared` overrides the defaults, but never the rank's identity."""
    rank, attempt = position.rank(local_rank), rendezvous.attempt
    ownership = Ownership(local_rank, position.procs_per_node, position.world_size)
    defaults = {
        "ROLE_NAME": "default",
        "TORCHELASTIC_ERROR_FILE": str(scratch / f"error-{attempt}-{rank}.json"),
        **ownership.pjrt_variables(rendezvous.xla_port),
    }
    identity = {
        **ownership.pjrt_variables(),
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(position.world_size),
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
        "TORCHELASTIC_MAX_RESTARTS": str(rendezvous.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # rank 0's probe provides the store
        REFUSAL_FILE: str(scratch / f"refusal-{attempt}-{rank}"),
    }
    return defaults | _for_any_command(job, position, rendezvous, shared) | identity


def for_launcher(
    job: JobConfig,
    position: NodePosition,
    rendezvous: Rendezvous,
    shared: Mapping[str, str],
    address: str | None,
) -> dict[str, str]:
    """The environment of the command under `launch: PerNode`.

    It has no per-rank variables, since a launcher that saw them would act as a rank itself.
    """
    env = _for_any_command(job, position, rendezvous, shared)
    # torchrun takes the default of each of its flags from such a variable.
    flags = ("NNODES", "NPROC_PER_NODE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
    defaults = Ownership(0, 1, position.world_size).pjrt_variables(rendezvous.xla_port)
    if address:  # a c10d rendezvous would hand out the pod's name, which no peer can resolve
        defaults["PET_LOCAL_ADDR"] = address
    return (
        {"PET_RDZV_ID": job.run_id} | defaults | env | {f"PET_{flag}": env[flag] for flag in flags}
    )


def _for_any_command(
    job: JobConfig, position: NodePosition, rendezvous: Rendezvous, shared: Mapping[str, str]
) -> dict[str, str]:
    env = {name: value for name, value in shared.items() if name not in IDENTITY}
    env |= node_identity(position)
    env["MASTER_ADDR"], env["MASTER_PORT"] = rendezvous.host, str(rendezvous.port)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [startup.FOLDER, env.get("PYTHONPATH")]))
    env[ATTEMPT] = str(rendezvous.attempt)
    if job.auto_init != AutoInit.NONE:
        env[AUTO_INIT] = job.auto_init.value
    return env


def expand(argument: str, env: Mapping[str, str]) -> str:
    """Replaces `$(NAME)` with the variable's value, if it is set. `$$(NAME)` escapes that.

    Any other text stays as it is.
    """

    def substitute(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if name not in env:
            return match[0]
        return match[0][1:] if escaped else env[name]

    return re.sub(r"(\$?)\$\(([\w.-]+)\)", substitute, argument)
