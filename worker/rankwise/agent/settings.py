"""Everything that an agent is told when it starts."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.library.topology import whole_number
from rankwise.protocol import codec, config
from rankwise.protocol.config import Handover, JobConfig, Variable
from rankwise.protocol.history import Policy
from rankwise.protocol.identity import Assignment, NodePosition
from rankwise.protocol.verdict import Verdict


@dataclass(frozen=True)
class Settings:
    """Comes from the pod's files and variables, or from the flags of a worker started by hand."""

    job: JobConfig
    position: NodePosition  # its `node` is the pod's index, except in the result of `assigned`
    token: str
    coordinator: str  # its host
    port: int  # the coordinator's
    home: Path  # a writable folder
    policy: Policy = Policy()  # where there is no `policy_file`, or it cannot be read
    policy_file: Path | None = None
    handover: Handover = Handover()
    code: tuple[Path, ...] = ()  # the parts of the archive with the user's code
    revision: int = 0  # of that code
    incarnation: int = 0
    address: str | None = None  # this node's IP
    machine: str | None = None
    ready_port: int | None = None  # for the kubelet's readiness probe, so only in a pod
    listen_port: int | None = None  # where this pod answers for the coordinator, if not on `port`
    listener: int | None = None  # in local mode, the descriptor of a socket that listens there
    parent_pipe: int | None = None  # in local mode, a descriptor that closes when the CLI dies
    # How long an agent waits for the coordinator, and that for an agent. In a pod there is no
    # limit: the operator decides.
    coordinator_timeout: float | None = None

    def assigned(self, assignment: Assignment | None) -> "Settings":
        """These settings, with the position that an attempt's assignment gives to this pod."""
        position = assignment and assignment.position_of(self.position.node)
        return replace(self, position=position) if position else self

    def locate(self, verdict: Verdict) -> Verdict:
        """The verdict, with this pod and its machine filled in."""
        return replace(verdict, node_index=self.position.node, node_name=self.machine)

    def read_policy(self) -> Policy:
        """Reads the file afresh, since the kubelet rewrites it when the job's policy is edited."""
        if self.policy_file:
            with contextlib.suppress(OSError, ValueError):
                return codec.loads(Policy, self.policy_file.read_bytes())
        return self.policy


def from_config(env: Mapping[str, str]) -> Settings:
    """For an agent that the operator or local mode started."""
    folder = Path(env[Variable.CONFIG])
    return Settings(
        job=codec.loads(JobConfig, (folder / config.JOB_FILE).read_bytes()),
        position=NodePosition(
            *(int(env[name]) for name in ("NODE_RANK", "NNODES", "NPROC_PER_NODE"))
        ),
        token=(folder / config.TOKEN_FILE).read_text(),
        coordinator=env[Variable.COORDINATOR],
        port=int(env[Variable.PORT]),
        home=Path(env[Variable.HOME]),
        policy_file=folder / config.POLICY_FILE,
        handover=codec.loads(Handover, (folder / config.HANDOVER_FILE).read_bytes()),
        code=tuple(sorted(folder.glob(f"{config.CODE_PREFIX}*"))),
        revision=whole_number(env, Variable.REVISION) or 0,
        incarnation=int(env[Variable.INCARNATION]),
        address=env[Variable.ADDRESS],
        machine=env.get(Variable.MACHINE),
        ready_port=whole_number(env, Variable.READY_PORT),
        listen_port=whole_number(env, Variable.LISTEN_PORT),
        listener=whole_number(env, Variable.LISTENER),
        parent_pipe=whole_number(env, Variable.PARENT_PIPE),
    )
