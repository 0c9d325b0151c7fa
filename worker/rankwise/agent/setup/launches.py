"""Works out the command and environment of each process that an attempt starts on this node."""

import os
import shlex
from collections.abc import Collection, Iterator
from dataclasses import replace

from rankwise.agent.process.ranks import Launch
from rankwise.agent.settings import Settings
from rankwise.agent.setup import environment
from rankwise.agent.setup.environment import Rendezvous, expand
from rankwise.agent.setup.preflight import Inspection
from rankwise.agent.setup.workspace import Workspace
from rankwise.console import log
from rankwise.errors import SetupError
from rankwise.launchers import torchrun
from rankwise.launchers.rendezvous import LauncherSettings
from rankwise.machine import nccl, network
from rankwise.protocol import codec
from rankwise.protocol.config import LaunchMode
from rankwise.protocol.identity import NodePosition, node_identity
from rankwise.protocol.messages import Order
from rankwise.protocol.work import SaveSettings
from rankwise.startup import (
    CHECKPOINT,
    DATA_VERSION,
    LAUNCHER,
    PER_ATTEMPT,
    POSITION,
    RECORD,
    REFUSAL_FILE,
    SAVES,
)


def launches(
    settings: Settings, workspace: Workspace, inspection: Inspection, order: Order, host: str
) -> list[Launch]:
    """The processes to start for an order to run. `host` is node 0's address."""
    assert order.store, "an order to run names the store"
    store = order.store
    rendezvous = Rendezvous(
        order.history.attempt, order.max_restarts, host, store.port, store.xla_port
    )
    if order.p2p_limitation and (overrides := nccl.without_peer_to_peer(inspection.env)):
        log(f"node {settings.position.node}: {nccl.explain(overrides, order.p2p_limitation)}")
    if order.resumes and settings.job.resume_args and settings.position.node == 0:
        log(f"adding resumeArgs to the command: {shlex.join(settings.job.resume_args)}")
    has_original_size = is_as_submitted(settings, rendezvous.attempt)
    return list(_plan(settings, workspace, inspection, order, rendezvous, has_original_size))


def is_as_submitted(settings: Settings, attempt: int) -> bool:
    """Whether the job is known to have the size for which its command was written."""
    roster = settings.read_policy().roster
    if not roster:
        return True
    return attempt == 0 and roster.generation <= 1 and roster.nodes == settings.position.nodes


def next_launches(
    settings: Settings, workspace: Workspace, inspection: Inspection, order: Order, host: str
) -> list[Launch]:
    """The processes of the attempt after `order`, for starting standbys ahead of it.

    They lack the variables in `PER_ATTEMPT`, whose values come only with that attempt's order.
    Their node and size are those of `settings`, and so a guess. A spare's node may be too high.
    """
    order = replace(order, resumes=order.history.has_stepped)
    rendezvous = Rendezvous(0, 0, host, 0, 1)
    return list(_plan(settings, workspace, inspection, order, rendezvous, omitted=PER_ATTEMPT))


def _plan(
    settings: Settings,
    workspace: Workspace,
    inspection: Inspection,
    order: Order,
    rendezvous: Rendezvous,
    has_original_size: bool = False,
    omitted: Collection[str] = (),
) -> Iterator[Launch]:
    job, position = settings.job, settings.position
    if order.resumes:
        job = replace(job, command=job.command + job.resume_args)
    address = settings.address or network.address_towards(rendezvous.host)
    shared = environment.tuning(position, inspection, address) | dict(inspection.env)
    shared |= node_identity(position)  # `prepare` ran with the pod's index and first size
    if order.p2p_limitation:
        shared |= nccl.without_peer_to_peer(shared)
    if order.warm_restart:
        shared[RECORD] = str(os.getpid())
    if order.warm_restart and workspace.data_version:
        shared[DATA_VERSION] = workspace.data_version
    if job.checkpoint:
        shared[CHECKPOINT] = "1"
    is_in_pod, earlier = settings.ready_port is not None, order.history.work.script_save
    shared[SAVES] = codec.dumps(
        SaveSettings(
            *(rendezvous.attempt, order.protects_checkpoints, is_in_pod, earlier),
            *(job.run_id, str(workspace.scratch)),
        )
    )
    if job.launch == LaunchMode.PER_NODE:
        env = environment.for_launcher(job, position, rendezvous, shared, address)
        refusal_file = str(workspace.scratch / f"refusal-{rendezvous.attempt}")
        env[LAUNCHER] = LauncherSettings(
            *(position.node, position.nodes, position.procs_per_node),
            *(rendezvous.host, rendezvous.port, job.run_id),
            *(max(order.grace, job.pod_grace_seconds), refusal_file),
        ).dumps()
        command = tuple(expand(word, env) for word in job.command)
        yield Launch(
            f"node {position.node}", command, env, workspace.folder, refusal_file=refusal_file
        )
        return
    words, shown = job.command, None
    if wrapper := torchrun.unwrap(job.command):
        flags = {name: expand(text, shared) for name, text in wrapper.flags.items()}
        if not has_original_size:
            flags.pop("nnodes", None)
        wrapper = replace(wrapper, flags=flags, program=expand(wrapper.program, shared))
        _check_shape(wrapper, position, len(inspection.gpus or ()))
        words, shown = wrapper.rank_command(shared, workspace.folder), wrapper.shown_ranks()
        if "role" in flags:
            shared["ROLE_NAME"] = flags["role"]
    for local_rank in range(position.procs_per_node):
        env = environment.for_rank(job, position, local_rank, rendezvous, shared, workspace.scratch)
        env = {name: value for name, value in env.items() if name not in omitted}
        rank, command = position.rank(local_rank), tuple(expand(word, env) for word in words)
        is_shown = not shown or local_rank in shown
        yield Launch(
            f"rank {rank}",
            command,
            env,
            workspace.folder,
            rank,
            is_shown,
            env.get(REFUSAL_FILE),
            local_rank,
            frozenset(name for name in POSITION if any(f"$({name})" in word for word in words)),
        )


def _check_shape(wrapper: torchrun.Torchrun, position: NodePosition, gpus: int) -> None:
    """Checks torchrun's flags against the job's nodes and ranks.

    The operator has checked them too, but could not expand their variables or count the GPUs.
    """
    if conflict := wrapper.conflict(position.nodes, position.procs_per_node):
        raise SetupError(conflict)
    if (
        wrapper.flags.get("nproc-per-node") in ("auto", "gpu")
        and position.procs_per_node == 1 < gpus
    ):
        raise SetupError(
            f"--nproc-per-node asks for a rank on each of {gpus} GPUs, but the job has 1 rank on "
            f"a node; set gpusPerNode to {gpus}"
        )
