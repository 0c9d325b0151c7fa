"""The operator's part in a local run: it follows the job and ends it when it must."""

import asyncio
import contextlib
import signal
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from rankwise import console
from rankwise.agent.process import signals
from rankwise.protocol.channel import listen
from rankwise.protocol.history import History
from rankwise.protocol.messages import FINAL_PHASES, Phase, Report, TerminationMessage
from rankwise.protocol.verdict import Cause, Verdict
from rankwise_cli.client import scaling
from rankwise_cli.errors import InputError
from rankwise_cli.local.agents import Agents
from rankwise_cli.local.plan import Plan, stop_seconds
from rankwise_cli.local.pods import LocalPods
from rankwise_cli.local.service import Service
from rankwise_cli.local.upkeep import Upkeep, replaces_agents
from rankwise_cli.output import say
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.spec import Spec
from rankwise_operator.decide import outcome, progress, warnings, work
from rankwise_operator.decide import status as statuses
from rankwise_operator.decide.outcome import Outcome
from rankwise_operator.observer import Observer
from rankwise_operator.plan.objects import NewPod

# The time that agents get, after the ranks' grace period, to kill them and write their output.
EXIT_MARGIN_SECONDS = 15
# How soon to look again whether a dead agent's ranks are gone.
ORPHAN_SECONDS = 0.01
# The longest wait for reports that are still on their way when the last agent has exited.
LAST_REPORT_SECONDS = 1


@dataclass(frozen=True)
class Hooks:
    """How a caller follows a local run. By default the job's output goes to our own streams."""

    on_line: Callable[[int, str], None] = console.write
    # Called several times a second until the job ends. An exception from it kills the job.
    on_status: Callable[[TrainingJob], None] = lambda _: None
    on_start: Callable[["Supervisor"], None] = lambda _: None
    # In a job whose agents are replaced, a pod index stays without one while this returns False.
    may_start: Callable[[int], bool] = lambda _: True


class Supervisor:
    """Starts a local job's agents, keeps `job` up to date, and decides when the job has ended.

    It uses the operator's own decisions, but replaces agents only in a job that sets `spareNodes`
    or `minNodes`. `run` is called once. Afterwards `job` has the final status, and `signals` holds
    the signals that the user sent.
    """

    def __init__(self, job: TrainingJob, plan: Plan, hooks: Hooks) -> None:
        self.job = job
        self.signals: list[int] = []  # that told us to stop
        self._plan, self._hooks = plan, hooks
        self._changed = asyncio.Event()
        self._history = History()
        self._upkeep: Upkeep | None = None

    def scale(
        self, nodes: int, min_nodes: int | None = None, spare_nodes: int | None = None
    ) -> None:
        """Changes the running job's size, as `rankwise scale` does. Only a hook may call it."""
        job = self.job
        if not self._upkeep:
            raise InputError("a local job can be scaled only if it sets minNodes or spareNodes")
        if patch := scaling.changes(job, nodes, min_nodes, spare_nodes):
            spec = Spec.model_validate(job.spec.manifest() | patch)
            self._plan.make_room(spec)
            # A job that no API server has stored has no generation until it is edited.
            generation = (job.metadata.generation or 1) + 1
            metadata = job.metadata.model_copy(update={"generation": generation})
            self.job = job.model_copy(update={"spec": spec, "metadata": metadata})
            self._changed.set()

    async def run(self, listener: socket.socket, token: str) -> None:
        """Leaves the final status in `job`, and no process behind."""
        agents = Agents(self._changed.set, self._hooks.on_line)
        signals.handle(stop=self._interrupt, forward=agents.send)
        observer = Observer([], token, self._changed.set, self.job.spec.lease)
        pods = LocalPods(self._plan, agents)
        with contextlib.ExitStack() as undo:
            undo.callback(lambda: agents.close(output_timeout=0.5 if self.signals else None))
            undo.callback(observer.close)
            if replaces_agents(self.job.spec):
                service = Service(token)
                undo.callback((await listen(listener, service.accept)).close)
                self._upkeep = Upkeep(pods, service, observer, self._hooks.may_start)
            else:
                for index in range(self.job.spec.nodes):
                    pods.start(self.job, NewPod(index), None, None if index else listener)
                observer.follow([pods[0].contact])
            self._hooks.on_start(self)
            while not (result := self._update(pods, observer.report)):
                self._hooks.on_status(self.job)
                await self._wait()
            ended_at = time.time()
            if result.phase != Phase.SUCCEEDED:
                agents.stop()
            await self._wait_for_exits(agents, pods)
            await self._wait_for_last_report(observer)
            self._end(result, pods, observer.report, ended_at)

    def _end(
        self, result: Outcome, pods: LocalPods, report: Report | None, ended_at: float
    ) -> None:
        """Sets the final status, with the checkpoint that the agents wrote while they stopped.

        Their counts and verdicts are left out, since they take that stop for a disruption.
        """
        messages = filter(None, (pod.termination_message for pod in pods.values()))
        copies = [copy.history for copy in (*messages, report) if copy]
        job, history = warnings.noted(self.job, report), work.with_latest(self._history, copies)
        job = progress.with_charts(job, report)
        if report and not result.progress:
            result = replace(result, progress=report.progress)
        self.job = job.model_copy(update={"status": statuses.ended(job, result, history, ended_at)})

    async def _wait_for_last_report(self, observer: Observer) -> None:
        deadline = time.monotonic() + LAST_REPORT_SECONDS
        while observer.is_connected and len(self.signals) < 2 and time.monotonic() < deadline:
            await self._wait()

    async def _wait_for_exits(self, agents: Agents, pods: LocalPods) -> None:
        """Gives the agents time to stop. Waiting for a slow reader of our output does not count."""
        seconds_left: float = stop_seconds(self.job) + EXIT_MARGIN_SECONDS
        while None in agents.exit_codes and len(self.signals) < 2 and seconds_left > 0:
            if self._upkeep and self._upkeep.coordinator in pods.exit_codes():
                agents.stop()  # one that had not joined yet will never hear of the outcome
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

    def _update(self, pods: LocalPods, report: Report | None) -> Outcome | None:
        """Updates the job's status, and returns its outcome once it has one."""
        if self._upkeep and not pods.clear_exited():
            asyncio.get_running_loop().call_later(ORPHAN_SECONDS, self._changed.set)
        exits, coordinator = pods.exit_codes(), self._upkeep.coordinator if self._upkeep else 0
        messages = {pod: written for pod in exits if (written := pods[pod].termination_message)}
        self._history = statuses.gather_history(self.job.status, messages.values(), report)
        self.job = progress.with_charts(warnings.noted(self.job, report), report)
        shown = report or Report(Phase.PENDING, "waiting for the agents to start", self._history)
        if shown.phase not in FINAL_PHASES:
            status = statuses.ongoing(self.job, shown, time.time())
            self.job = self.job.model_copy(update={"status": status})
        # An agent may exit before the coordinator's report arrives, which has more verdicts.
        is_complete = coordinator in exits or self._history.attempt <= 0
        if result := outcome.from_agents(
            messages.values() if is_complete else [], report, self._history
        ):
            return result
        if self.signals:
            name = signal.Signals(self.signals[0]).name
            return Outcome(Phase.FAILED, "Interrupted", f"interrupted by {name}")
        if not self._upkeep:
            result = self._outcome_of_lost_agent(exits, messages)
        elif not any(message.outcome for message in messages.values()):
            kept = self._upkeep.advance(self.job, self._history)
            self.job, result = (self.job, kept) if isinstance(kept, Outcome) else (kept, None)
        if result:
            return result
        deadline = outcome.deadline(self.job, has_started=self._history.attempt >= 0)
        return deadline[1] if deadline and time.time() >= deadline[0] else None

    def _outcome_of_lost_agent(
        self, exits: Mapping[int, int], messages: Mapping[int, TerminationMessage]
    ) -> Outcome | None:
        for node, code in exits.items():
            if not (written := messages.get(node, TerminationMessage())).outcome:
                message = (
                    f"its agent died with code {code}, and local mode replaces no node "
                    "without spareNodes or minNodes"
                )
                verdict = written.unfit or Verdict(Cause.NODE_LOST.value, message, node_index=node)
                last = self._history.last_failure  # a GPU fault may be on record already
                is_known = last and last.cause == verdict.cause == Cause.GPU_FAULT
                new_verdict = None if is_known else verdict
                return Outcome(Phase.FAILED, str(verdict.cause), verdict.with_hint, new_verdict)
        return None
