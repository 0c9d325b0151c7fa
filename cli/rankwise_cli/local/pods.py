"""A local job's agents, described as pods, so that the operator's decisions apply to them."""

import contextlib
import socket
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.protocol import codec
from rankwise.protocol.config import LOOPBACK, Variable
from rankwise.protocol.messages import TerminationMessage
from rankwise.protocol.voters import Contact
from rankwise_cli.local import kubelet
from rankwise_cli.local.agents import Agents
from rankwise_cli.local.plan import Plan, PlannedAgent
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import TRAINER
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan.objects import NewPod


def open_listener() -> socket.socket:
    return socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)


@dataclass
class LocalPod:
    """One agent. It has ended only once the ranks that it may have left behind are gone too."""

    planned: PlannedAgent
    process: subprocess.Popen[bytes]
    contact: Contact
    created: float = field(default_factory=time.time)
    ended_at: float | None = None

    @property
    def termination_message(self) -> TerminationMessage | None:
        with contextlib.suppress(ValueError):
            return codec.loads(TerminationMessage, self._read_message())
        return None

    def write_policy(self, text: str) -> None:
        kubelet.write_policy(Path(self.planned.env[Variable.CONFIG]), text)

    def as_pod(self) -> Pod:
        """The pod with the status that a kubelet would give it."""
        is_running, pod = self.ended_at is None, self.planned.pod
        state: dict[str, object] = {"running": {}}
        if not is_running:
            code = self.process.returncode
            ending = {"exitCode": 128 - code if code < 0 else code, "message": self._read_message()}
            state = {"terminated": ending}
        trainer = {"name": TRAINER, "containerID": "local", "ready": is_running, "state": state}
        status = {"phase": "Running" if is_running else "Failed", "containerStatuses": [trainer]}
        metadata = pod["metadata"] | {"creationTimestamp": times.show(self.created)}
        spec = pod["spec"] | {"nodeName": kubelet.MACHINE}
        return Pod({"metadata": metadata, "spec": spec, "status": status})

    def _read_message(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            return Path(self.planned.env[Variable.TERMINATION_MESSAGE]).read_text("utf-8")
        return ""


class LocalPods(dict[int, LocalPod]):
    """The latest agent of each pod index."""

    def __init__(self, plan: Plan, agents: Agents) -> None:
        self._plan, self._agents = plan, agents

    def start(
        self, job: TrainingJob, new: NewPod, coordinator: int | None, listener: socket.socket | None
    ) -> None:
        """The agent takes over `listener`. `coordinator` is as for `objects.pod`."""
        with listener or contextlib.nullcontext():
            planned = self._plan.agent(job, new, coordinator)
            process = self._agents.start(self._plan.entrypoint, planned.env, listener)
            port = listener.getsockname()[1] if listener else 0
        contact = Contact(new.node, new.incarnation, LOOPBACK, port, kubelet.MACHINE)
        self[new.node] = LocalPod(planned, process, contact)

    def exit_codes(self) -> dict[int, int]:
        """Of the agents that have exited, by index."""
        codes = {index: pod.process.returncode for index, pod in self.items()}
        return {index: code for index, code in codes.items() if code is not None}

    def clear_exited(self) -> bool:
        """Kills what exited agents have left, and returns whether it is all gone."""
        exited = [self[index] for index in self.exit_codes() if self[index].ended_at is None]
        if exited and self._agents.kill_orphans():
            return False
        for pod in exited:
            pod.ended_at = time.time()
        return True
