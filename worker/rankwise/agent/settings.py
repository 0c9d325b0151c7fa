"""Everything that an agent is told when it starts."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.library.topology import whole_number
from rankwise.protocol import codec, config
from rankwise.protocol.config import Handover, JobConfig, Variable
from rankwise.protocol.history import Policy
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.verdict import Verdict


@dataclass(frozen=True)
class Settings:
    job: JobConfig
    place: NodePosition
    token: str
    coordinator: str
    port: int
    home: Path
    policy: Policy = Policy()
    policy_file: Path | None = None
    handover: Handover = Handover()
    code: tuple[Path, ...] = ()
    incarnation: int = 0
    address: str | None = None
    machine: str | None = None
    ready_port: int | None = None
    listener: int | None = None
    lifeline: int | None = None
    patience: float = math.inf  # without a coordinator; in a job, the operator decides instead

    def locate(self, verdict: Verdict) -> Verdict:
        return replace(verdict, node_index=self.place.node, node_name=self.machine)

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
        place=NodePosition(*(int(env[name]) for name in ("NODE_RANK", "NNODES", "NPROC_PER_NODE"))),
        token=(folder / config.TOKEN_FILE).read_text(),
        coordinator=env[Variable.COORDINATOR],
        port=int(env[Variable.PORT]),
        home=Path(env[Variable.HOME]),
        policy_file=folder / config.POLICY_FILE,
        handover=codec.loads(Handover, (folder / config.HANDOVER_FILE).read_bytes()),
        code=tuple(sorted(folder.glob(f"{config.CODE_PREFIX}*"))),
        incarnation=int(env[Variable.INCARNATION]),
        address=env[Variable.ADDRESS],
        machine=env.get(Variable.MACHINE),
        ready_port=whole_number(env, Variable.READY_PORT),
        listener=whole_number(env, Variable.LISTENER),
        lifeline=whole_number(env, Variable.LIFELINE),
    )
