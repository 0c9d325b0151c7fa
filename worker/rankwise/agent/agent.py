"""The agent's loop: it follows orders, and tells the coordinator how its ranks are doing."""

import asyncio
import contextlib
import secrets
import time
from dataclasses import replace

from rankwise.agent.coordinator_client import CoordinatorClient
from rankwise.agent.monitor.monitor import Monitor
from rankwise.agent.process.ranks import STUCK_SECONDS, Launch
from rankwise.agent.process.reaper import Reaper
from rankwise.agent.settings import Settings
from rankwise.agent.setup import workspace
from rankwise.agent.setup.launches import launches, next_launches
from rankwise.agent.setup.ports import Readiness, StorePorts
from rankwise.agent.setup.preparation import Preparation
from rankwise.agent.standby.pool import NextAttempt, StandbyPool
from rankwise.agent.termination_message import TerminationMessageFile
from rankwise.console import head_output, log
from rankwise.errors import SetupError
from rankwise.protocol.config import Handover, LaunchMode
from rankwise.protocol.history import SUSPECT_FAILURES
from rankwise.protocol.messages import (
    Action,
    Dismissal,
    Hardware,
    Join,
    NodeState,
    Order,
    Phase,
    TerminationMessage,
)
from rankwise.protocol.queries import Stacks
from rankwise.protocol.verdict import MESSAGE_BYTES, Cause, SecondaryFailure, Verdict
from rankwise.text import one_line

LEASE_CHECK_SECONDS = 0.5
_OUTCOMES = {Action.SUCCEED: Phase.SUCCEEDED, Action.FAIL: Phase.FAILED}


class Agent:
    def __init__(
        self, settings: Settings, coordinator: tuple[str, int], notes: TerminationMessageFile
    ) -> None:
        self.link = CoordinatorClient(
            settings, coordinator, self._introduce, self._obey, self._stacks
        )
        self._settings, self._notes = settings, notes
        self._workspace = workspace.unpack(settings.job, settings.home, settings.code)
        self._instance = secrets.token_hex(8)
        self.reaper = Reaper()
        self._readiness = Readiness(settings.ready_port)
        self._changed = asyncio.Event()
        self._note = TerminationMessage(history=settings.handover.history.brief())
        policy = settings.read_policy()
        self._order = Order(
            Action.STOP,
            self._note.history,
            policy.stop_grace_seconds,
            policy.max_restarts,
            warm_restart=policy.warm_restart,
        )  # the latest, and until there is one, what it would be
        self._foreseen: tuple[object, list[Launch]] = None, []
        self._attempt = -1
        self._watch: Monitor | None = None
        self._interruption: Verdict | None = None  # why we ended this attempt without an order
        self._leaving = False
        self._dismissed = False
        self._may_run_out_of_memory = _ran_out_of_memory(settings.handover)
        self._ports = StorePorts(settings.address) if settings.place.node == 0 else None
        self._preparation = Preparation(
            settings, self._workspace, self.reaper, self._prepared_further
        )
        self.standbys = StandbyPool(settings.place.node, self.reaper, self._outlook, self._publish)

    async def run(self) -> bool:
        """Returns whether the job succeeded, once this node has nothing left to do."""
        while not self._is_over or (self._is_busy and not self._is_stuck):
            self._changed.clear()
            await self._changed.wait()
        await self._preparation.close()
        await self.link.flush(seconds=2)
        return self._note.outcome == Phase.SUCCEEDED

    async def keep_lease(self) -> None:
        # Node 0 shares its process with the coordinator, so it cannot be cut off from it.
        in_touch = time.monotonic()
        while True:
            self._readiness.set(self.link.has_lease and not self._preparation.doing)
            if self.link.has_lease:
                in_touch = time.monotonic()
            elif time.monotonic() - in_touch > self._settings.patience and not self._dismissed:
                self._obey(Dismissal(f"no coordinator for {self._settings.patience:g} s"))
            if not self.link.has_lease and self._settings.place.node != 0:
                lost, grace = "lost contact with the coordinator", self._order.grace
                self._interrupt(
                    Verdict(Cause.NODE_LOST, lost, secondary=SecondaryFailure.LOST_PEER), grace
                )
                if self._watch:  # the coordinator waits no longer, even for a pod that is saving
                    self._watch.ranks.shorten_grace(grace)
            await asyncio.sleep(LEASE_CHECK_SECONDS)

    def leave(self) -> None:
        """The pod was told to stop."""
        if not self._leaving:
            self._leaving = True
            verdict = Verdict(Cause.DISRUPTED, "was told to stop")
            self._interrupt(verdict, self._settings.job.pod_grace_seconds)
            self._publish()

    def forward(self, number: int) -> None:
        if self._watch:
            self._watch.ranks.forward(number)

    @property
    def _is_busy(self) -> bool:
        watch = self._watch
        return watch is not None and (not watch.ranks.gone or watch.gpu_check.is_running)

    @property
    def _is_stuck(self) -> bool:
        return self._watch is not None and self._watch.ranks.is_stuck

    @property
    def _lost_gpu(self) -> Verdict | None:
        """The node stays until the attempt has its verdict, but must not begin another."""
        return self._watch.gpu_check.fault if self._watch else None

    @property
    def _is_over(self) -> bool:
        return bool(self._note.outcome or self._leaving or self._dismissed)

    def _interrupt(self, verdict: Verdict, grace: float) -> None:
        watch = self._watch
        if watch and not watch.ranks.stopping and (self._leaving or not watch.ranks.done):
            if not watch.ranks.done:
                log(f"node {self._settings.place.node} {verdict.message}; stopping its ranks")
                self._interruption = verdict
            watch.stop(grace)
            self._publish()

    def _obey(self, order: Order | Dismissal) -> None:
        if isinstance(order, Dismissal):
            log(f"leaving the job: {order.reason}")
            self._dismissed = True
        else:
            self._order = order
            self._note = replace(
                self._note,
                outcome=self._note.outcome or _OUTCOMES.get(order.action),
                history=self._note.history.merge(order.history).brief(),
                message=order.message,
                progress=order.progress,
            )
            if failure := order.history.last_failure:
                self._may_run_out_of_memory |= failure.cause == Cause.HOST_OUT_OF_MEMORY
                if order.ousted == self._instance:
                    self._make_way(_reason_to_move(failure))
                elif self._lost_gpu and not order.history.is_open and not self._is_over:
                    self._make_way(self._lost_gpu)
            if order.history.attempt > self._attempt and not self._is_busy:
                self._begin(order)
            self._notes.write(self._note)
        if self._watch and isinstance(order, Order) and order.action == Action.RUN:
            self._watch.set_triage(order.triage, order.is_urgent)
        elif self._watch:
            self._watch.stop(self._order.grace)
            if self._order.kills_blocked:
                self._watch.blocked.kill()
        self._publish()

    def _begin(self, order: Order) -> None:
        self._attempt, self._watch, self._interruption = order.history.attempt, None, None
        if order.action != Action.RUN:
            return
        if self._is_over:
            self._interruption = Verdict(Cause.DISRUPTED, "was told to stop")
            return
        if self._attempt and self._settings.ready_port is not None:  # in a pod
            head_output(self._attempt)
        if self._ports:
            self._ports.take(hold=self._settings.job.launch == LaunchMode.PER_RANK)
        self._note = replace(self._note, ran=True)
        self._notes.write(self._note)  # first, in case the ranks get the container killed
        inspection, store = self._preparation.inspection, order.store
        assert inspection, "only a node that is ready is told to run"
        host = (store and store.host) or self.link.host
        try:
            planned = launches(self._settings, self._workspace, inspection, order, host)
        except (SetupError, OSError) as error:
            self._interruption = Verdict(Cause.SETUP, one_line(str(error), MESSAGE_BYTES))
        else:
            self._watch = Monitor(
                self._attempt,
                self._settings,
                inspection,
                planned,
                self.reaper,
                self.link.send,
                self._ranks_changed,
                lambda probed: self.standbys.release(probed, is_restart=self._attempt > 0),
            )

    async def _stacks(self) -> Stacks:
        return await self._watch.stacks() if self._watch and self._is_busy else Stacks()

    def _outlook(self) -> NextAttempt:
        order, inspection = self._order, self._preparation.inspection
        watch = self._watch if self._is_busy else None
        if self._is_over or self._preparation.doing or not inspection:
            return NextAttempt()
        if not order.warm_restart:
            return NextAttempt(cold_reason="warmRestart is false")
        if watch and self._may_run_out_of_memory:
            return NextAttempt(cold_reason="the job has run out of memory before")
        if self._foreseen[0] != (key := (self._attempt, order.history.has_stepped)):
            self._foreseen = key, []
            with contextlib.suppress(SetupError, OSError):  # the attempt itself will say so
                planned = next_launches(
                    self._settings, self._workspace, inspection, order, self.link.host
                )
                self._foreseen = key, planned
        return NextAttempt(self._foreseen[1], monitor=watch)

    def _state(self) -> NodeState:
        settings, watch, preparation = self._settings, self._watch, self._preparation
        failure = self._interruption or (watch.failure if watch else None)
        grace = settings.job.pod_grace_seconds if self._leaving else 0
        return NodeState(
            attempt=self._attempt,
            busy=self._is_busy,
            done=watch is not None and watch.ranks.done,
            failure=failure and settings.locate(failure),
            leaving_in=grace if self._is_over else None,
            store=self._ports.offer if self._ports else None,
            preparing="it has lost a GPU" if self._lost_gpu else preparation.doing,
            unfit=self._note.unfit or preparation.unfit,
            hardware=preparation.inspection.hardware() if preparation.inspection else Hardware(),
            settled=watch.settled if watch else None,
            exit_codes=watch.exit_codes if watch else (),
            is_warm=self.standbys.started_warm,
            is_blocked=watch is not None and watch.blocked.are_all,
        )

    def _prepared_further(self) -> None:
        unfit = self._preparation.unfit
        if unfit and unfit.is_disruption:
            self._make_way(unfit)
        self._publish()

    def _ranks_changed(self) -> None:
        if self._is_stuck:
            message = f"has a process that outlived SIGKILL by {STUCK_SECONDS:.0f} s"
            self._make_way(Verdict(Cause.NODE_LOST, message))
        self._publish()

    def _make_way(self, reason: Verdict) -> None:
        """For another pod, which may do better on another machine."""
        if not self._note.unfit:
            log(f"node {self._settings.place.node} leaves its machine: {reason.message}")
            self._note = replace(self._note, unfit=self._settings.locate(reason))
            self._notes.write(self._note)
        self._dismissed = True

    def _publish(self) -> None:
        self.link.send(self._state())
        self._changed.set()

    def _introduce(self) -> Join:
        settings = self._settings
        if self._watch:
            self._watch.resend_states()
        return Join(
            node=settings.place.node,
            incarnation=settings.incarnation,
            instance=self._instance,
            state=self._state(),
            history=self._note.history,
            machine=settings.machine,
            dialled=self.link.host,
            shape=(settings.place.nodes, settings.place.procs_per_node),
            predecessor=None if self._note.ran else settings.handover.predecessor,
            progress=self._watch.progress() if self._watch else None,
        )


def _ran_out_of_memory(handover: Handover) -> bool:
    return any(it.cause == Cause.HOST_OUT_OF_MEMORY for it in handover.history.failures)


def _reason_to_move(failure: Verdict) -> Verdict:
    if failure.cause == Cause.GPU_FAULT:
        return Verdict(Cause.GPU_FAULT, "had a GPU fault")
    return Verdict(Cause.NODE_LOST, f"was to blame for {SUSPECT_FAILURES} failures in a row")
