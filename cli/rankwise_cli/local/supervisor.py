"""The operator's part in a local run: it follows the job and ends it when it must."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise import console
from rankwise.agent.process import signals
from rankwise.protocol import codec
from rankwise.protocol.config import LOOPBACK, Variable
from rankwise.protocol.history import History
from rankwise.protocol.messages import FINAL_PHASES, Phase, Report, TerminationMessage
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.protocol.voters import Contact
from rankwise_cli.local.agents import Agents
from rankwise_cli.output import say
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.pod import DEFAULT_GRACE_SECONDS
from rankwise_operator.decide import outcome, warnings, work
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.outcome import Outcome
from rankwise_operator.observer import Observer

# The time that agents get, after the ranks' grace period, to kill them and write their output.
EXIT_MARGIN_SECONDS = 15
# The longest wait for reports that are still on their way when the last agent has exited.
LAST_REPORT_SECONDS = 1


def stop_seconds(job: TrainingJob) -> int:
    """The ranks' grace period after Ctrl-C. With a last checkpoint to write, it is a pod's."""
    grace, checkpoint = job.spec.failure_policy.stop_grace_seconds, job.spec.checkpoint
    return max(grace, DEFAULT_GRACE_SECONDS) if checkpoint and checkpoint.path else grace


@dataclass(frozen=True)
class Hooks:
    """How a caller follows a local run. By default the job's output goes to our own streams."""

    on_line: Callable[[int, str], None] = console.write
    # Called several times a second until the job ends. An exception from it kills the job.
    on_status: Callable[[TrainingJob], None] = lambda _: None


class Supervisor:
    """Starts a local job's agents, keeps `job` up to date, and decides when the job has ended.

    It uses the operator's own decisions, but replaces no node. `run` is called once. Afterwards
    `job` has the final status, and `signals` holds the signals that the user sent.
    """

    def __init__(
        self,
        job: TrainingJob,
        envs: Sequence[Mapping[str, str]],
        entrypoint: Sequence[str],
        hooks: Hooks,
    ) -> None:
        self.job = job
        self.signals: list[int] = []  # that told us to stop
        self._envs, self._entrypoint, self._hooks = envs, entrypoint, hooks
        self._changed = asyncio.Event()
        self._history = History()

    async def run(self, listener: socket.socket, token: str) -> None:
        """Leaves the final status in `job`, and no process behind."""
        agents = Agents(self._changed.set, self._hooks.on_line)
        signals.handle(stop=self._interrupt, forward=agents.send)
        contact = Contact(0, 0, LOOPBACK, listener.getsockname()[1])
        observer = Observer([contact], token, self._changed.set, self.job.spec.lease)
        with contextlib.ExitStack() as undo:
            undo.callback(lambda: agents.close(output_timeout=0.5 if self.signals else None))
            undo.callback(observer.close)
            with listener:
                for node, env in enumerate(self._envs):
                    agents.start(self._entrypoint, env, listener if node == 0 else None)
            while not (result := self._update(agents, observer.report)):
                self._hooks.on_status(self.job)
                await self._wait()
            ended_at = time.time()
            if result.phase != Phase.SUCCEEDED:
                agents.stop()
            await self._wait_for_exits(agents)
            await self._wait_for_last_report(observer)
            self._end(result, observer.report, ended_at)

    def _end(self, result: Outcome, report: Report | None, ended_at: float) -> None:
        """Sets the final status, with the checkpoint that the agents wrote while they stopped.

        Their counts and verdicts are left out, since they take that stop for a disruption.
        """
        messages = filter(None, map(self._termination_message, range(len(self._envs))))
        copies = [copy.history for copy in (*messages, report) if copy]
        job, history = warnings.noted(self.job, report), work.with_latest(self._history, copies)
        if report and not result.progress:
            result = replace(result, progress=report.progress)
        self.job = job.model_copy(update={"status": statuses.ended(job, result, history, ended_at)})

    async def _wait_for_last_report(self, observer: Observer) -> None:
        deadline = time.monotonic() + LAST_REPORT_SECONDS
        while observer.is_connected and len(self.signals) < 2 and time.monotonic() < deadline:
            await self._wait()

    async def _wait_for_exits(self, agents: Agents) -> None:
        """Gives the agents time to stop. Waiting for a slow reader of our output does not count."""
        seconds_left: float = stop_seconds(self.job) + EXIT_MARGIN_SECONDS
        while None in agents.exit_codes and len(self.signals) < 2 and seconds_left > 0:
            began = time.monotonic()
            await self._wait()
            if self.signals or not console.is_writing():
                seconds_left -= time.monotonic() - began

    def _interrupt(self, number: int) -> None:
        if not self.signals:
            say("stopping the ranks; press Ctrl-C again to kill them")
        self.signals.append(number)
        self._changed.set()

    async def _wait(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.25):
                await self._changed.wait()
        self._changed.clear()

    def _update(self, agents: Agents, report: Report | None) -> Outcome | None:
        """Updates the job's status, and returns its outcome once it has one."""
        exits = {node: code for node, code in enumerate(agents.exit_codes) if code is not None}
        messages = {node: written for node in exits if (written := self._termination_message(node))}
        self._history = statuses.gather_history(self.job.status, messages.values(), report)
        self.job = warnings.noted(self.job, report)
        shown = report or Report(Phase.PENDING, "waiting for the agents to start", self._history)
        if shown.phase not in FINAL_PHASES:
            status = statuses.ongoing(self.job, shown, time.time())
            self.job = self.job.model_copy(update={"status": status})
        # Another node may exit before node 0's report arrives. Wait, since that has more verdicts.
        is_complete = 0 in exits or self._history.attempt <= 0
        if result := outcome.from_agents(
            messages.values() if is_complete else [], report, self._history
        ):
            return result
        if self.signals:
            name = signal.Signals(self.signals[0]).name
            return Outcome(Phase.FAILED, "Interrupted", f"interrupted by {name}")
        for node, code in exits.items():
            if not (written := messages.get(node, TerminationMessage())).outcome:
                message = f"its agent died with code {code}, and local mode replaces no node"
                verdict = written.unfit or Verdict(Cause.NODE_LOST.value, message, node_index=node)
                last = self._history.last_failure  # a GPU fault may be on record already
                is_known = last and last.cause == verdict.cause == Cause.GPU_FAULT
                new_verdict = None if is_known else verdict
                return Outcome(Phase.FAILED, str(verdict.cause), verdict.with_hint, new_verdict)
        deadline = outcome.deadline(self.job, has_started=self._history.attempt >= 0)
        return deadline[1] if deadline and time.time() >= deadline[0] else None

    def _termination_message(self, node: int) -> TerminationMessage | None:
        try:
            return codec.loads(
                TerminationMessage,
                Path(self._envs[node][Variable.TERMINATION_MESSAGE]).read_bytes(),
            )
        except (OSError, ValueError):
            return None
