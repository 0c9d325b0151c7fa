"""Everything that an agent is told when it starts."""

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.agent.environment import Place
from rankwise.library.topology import SetupError, whole_number
from rankwise.protocol import codec, config
from rankwise.protocol.config import Handover, JobConfig, Variable
from rankwise.protocol.history import Policy

DEFAULT_PORT = 24000
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Settings:
    job: JobConfig
    place: Place
    token: str
    coordinator: str
    port: int
    home: Path
    policy: Policy = Policy()
    policy_file: Path | None = None
    handover: Handover = Handover()
    incarnation: int = 0
    address: str | None = None
    machine: str | None = None
    ready_port: int | None = None
    listener: int | None = None
    lifeline: int | None = None

    def read_policy(self) -> Policy:
        """The kubelet rewrites the file when the job's policy is edited."""
        if self.policy_file:
            with contextlib.suppress(OSError, ValueError):
                return codec.loads(Policy, self.policy_file.read_bytes())
        return self.policy


def from_config(env: Mapping[str, str]) -> Settings:
    """For an agent that the operator or local mode started."""
    folder = Path(env[Variable.CONFIG])
    return Settings(
        job=codec.loads(JobConfig, (folder / config.JOB_FILE).read_bytes()),
        place=_place(env),
        token=(folder / config.TOKEN_FILE).read_text(),
        coordinator=env[Variable.COORDINATOR],
        port=int(env[Variable.PORT]),
        home=Path(env[Variable.HOME]),
        policy_file=folder / config.POLICY_FILE,
        handover=codec.loads(Handover, (folder / config.HANDOVER_FILE).read_bytes()),
        incarnation=int(env[Variable.INCARNATION]),
        address=env[Variable.ADDRESS],
        machine=env.get(Variable.MACHINE),
        ready_port=whole_number(env, Variable.READY_PORT),
        listener=whole_number(env, Variable.LISTENER),
        lifeline=whole_number(env, Variable.LIFELINE),
    )


def standalone(command: Sequence[str], env: Mapping[str, str], home: Path) -> Settings:
    """For an agent that somebody started by hand."""
    place = _place(env)
    if place.nodes == 1:
        return Settings(JobConfig(tuple(command)), place, secrets.token_hex(), LOOPBACK, 0, home)
    if not env.get("MASTER_ADDR") or not env.get(Variable.TOKEN):
        raise SetupError(
            f"with NNODES={place.nodes}, set MASTER_ADDR to node 0's address "
            f"and {Variable.TOKEN} to the same secret on every node"
        )
    port = whole_number(env, "MASTER_PORT") or DEFAULT_PORT
    return Settings(
        JobConfig(tuple(command)), place, env[Variable.TOKEN], env["MASTER_ADDR"], port, home
    )


def _place(env: Mapping[str, str]) -> Place:
    place = Place(
        node=whole_number(env, "NODE_RANK") or 0,
        nodes=whole_number(env, "NNODES") or 1,
        procs_per_node=whole_number(env, "NPROC_PER_NODE") or 1,
    )
    if place.node >= place.nodes:
        raise SetupError(f"NODE_RANK is {place.node}, but must be below NNODES, {place.nodes}")
    return place
