"""The agent's loop: it feeds events to the state machine, and carries out its effects."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankwise.agent import events, tasks
from rankwise.agent.code import CodeService
from rankwise.agent.coordinator_client import Callbacks, CoordinatorClient, Instruction
from rankwise.agent.events import Effect, Event, LocalStatus, RanksStatus
from rankwise.agent.hosting import Host, open_port
from rankwise.agent.monitor.monitor import Monitor
from rankwise.agent.outputs.service import OutputService
from rankwise.agent.process.ranks import Launch
from rankwise.agent.process.reaper import Child, Reaper
from rankwise.agent.settings import Settings
from rankwise.agent.setup.launches import launches, next_launches
from rankwise.agent.setup.ports import Readiness, StorePorts
from rankwise.agent.setup.preparation import Preparation
from rankwise.agent.snapshots.service import SnapshotService
from rankwise.agent.standby.launched import LaunchedRanks
from rankwise.agent.standby.pool import NextAttempt, StandbyPool
from rankwise.agent.standby.undecided import undecided_variables
from rankwise.agent.state import AgentState
from rankwise.agent.termination_message import TerminationMessageFile
from rankwise.console import head_output, log
from rankwise.errors import SetupError
from rankwise.protocol.config import LaunchMode
from rankwise.protocol.messages import Hardware, Join, Order
from rankwise.protocol.queries import Stacks
from rankwise.protocol.revisions import CodeRequest
from rankwise.protocol.snapshots import SnapshotOrder
from rankwise.protocol.standby import SharedImports
from rankwise.startup import PROXY, SNAPSHOTS

LEASE_CHECK_SECONDS = 0.5


class Agent:
    """Owns everything on one node that does I/O, and makes no decisions of its own.

    An order travels one way: from the client to `AgentState`, whose effects start and stop the
    processes. The monitor watches those, and each change comes back as a new event, after which the
    client sends the node's state. `main` runs this object's loops side by side.
    """

    def __init__(self, settings: Settings, message_file: TerminationMessageFile) -> None:
        self._settings, self._message_file = settings, message_file
        policy = settings.read_policy()
        listener, contact = open_port(settings, policy)
        self._state = AgentState(settings, policy, secrets.token_hex(8), time.monotonic(), contact)
        self._event_handled = asyncio.Event()
        self.host = Host(settings, self._state, listener)
        callbacks = Callbacks(self._join, self._follow, self._stacks, self._can_exit)
        self.client = CoordinatorClient(settings, self._state.election, self.host, callbacks)
        self.reaper = Reaper()
        self.code = CodeService(settings, self.client.dial_again, self._on_change)
        self.outputs = OutputService(settings, lambda: self.code.workspace, self._on_change)
        self._readiness = Readiness(settings.ready_port)
        self._ports = StorePorts(settings.address) if listener else None
        self._preparation = Preparation(settings, self.code.workspace, self.reaper, self._on_change)
        self._monitor: Monitor | None = None  # of the latest attempt, also after it has ended
        self.standbys = StandbyPool(
            self._state.name, self.reaper, self._next_attempt, self._on_change
        )
        self.snapshots = SnapshotService(
            self.client.send, self.standbys, lambda: self._state.has_run_out_of_memory
        )
        self._launched: LaunchedRanks | None = None
        if settings.job.launch == LaunchMode.PER_NODE:
            self._launched = LaunchedRanks(self.standbys, lambda: self._busy_monitor)
        self._sent_imports: SharedImports | None = None  # on this connection
        self._next_launches: list[Launch] = []
        self._next_launches_key: object = None  # all that those depend on

    async def run(self) -> bool:
        """Returns, once this pod has nothing left to do, whether it is to exit with 0."""
        await tasks.run_with_services(self._until_it_can_exit(), self.code.run())
        await self._preparation.close()
        await self.client.flush(seconds=2)
        await self.outputs.close()
        return self._state.has_succeeded or self._state.is_released

    async def check_lease(self) -> None:
        """Keeps the pod's readiness and the state machine up to date with the lease.

        It also passes on what the coordinator may need: an edit of the policy, and ranks' imports.
        """
        election = self._state.election
        while True:
            is_held = self.client.has_lease
            has_coordinator = is_held and not election.follows_candidate
            self._readiness.set(has_coordinator and not self._preparation.doing)
            self.handle(events.LeaseChecked(is_held))
            if election.contact and election.note_own_policy(self._settings.read_policy()):
                self.client.send(election.news())
            self._share_imports()
            await asyncio.sleep(LEASE_CHECK_SECONDS)

    def handle(self, event: Event) -> None:
        for effect in self._state.handle(event, self._status(), time.monotonic()):
            self._carry_out(effect)
        self._event_handled.set()

    def forward_signal(self, number: int) -> None:
        if self._monitor:
            self._monitor.ranks.forward(number)

    async def _until_it_can_exit(self) -> None:
        while not self._can_exit():
            self._event_handled.clear()
            await self._event_handled.wait()

    def _on_change(self) -> None:
        if self._monitor and self._monitor.ranks.gone:
            self.snapshots.send_report()  # before the state, upon which the attempt may end
        if self._monitor and (self._monitor.ranks.gone or self._monitor.is_done):
            self.outputs.end_attempt()
        self.handle(events.StatusChanged())

    def _can_exit(self) -> bool:
        return self._state.can_exit(self._status())

    def _follow(self, instruction: Instruction) -> None:
        match instruction:
            case SnapshotOrder():
                self.snapshots.follow(instruction)
            case SharedImports():
                self.standbys.adopt(instruction)
            case CodeRequest():
                self.code.upload(instruction)
            case Order():
                self.code.follow(instruction.revision)
                self.handle(instruction)
            case _:
                self.handle(instruction)

    def _share_imports(self) -> None:
        state = self._state
        # Not node 0's if there is a choice, since rank 0 often imports more than the others.
        is_source = not state.is_spare and state.position.node == min(1, state.position.nodes - 1)
        if state.order.wants_imports and is_source:
            imports = self.standbys.shared_imports()
            if imports and imports != self._sent_imports:
                self._sent_imports = imports
                self.client.send(imports)

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case events.SendState():
                self.client.send(self._state.node_state(self._status()))
            case events.WriteTerminationMessage(message):
                self._message_file.write(message)
            case events.Log(text):
                log(text)
            case events.ForgetRanks():
                self._monitor = None
            case events.StartRanks(order):
                self.standbys.name = self._state.name
                self._start_ranks(order)
            case events.SitOut(order):
                self.standbys.name, attempt = self._state.name, order.history.attempt
                with contextlib.suppress(OSError):  # it is tried again once this pod has a node
                    self.code.install(order.history.revision)
                self.snapshots.sit_out(attempt, self._settings, self._store_host(order))
            case events.SetTriage(triage, is_urgent) if self._monitor:
                self._monitor.set_triage(triage, is_urgent)
            case events.StopRanks(grace, is_planned) if self._monitor:
                self.snapshots.begin_stop(grace, is_planned)
                self._monitor.stop(grace, self.snapshots.is_finishing)
            case events.LimitGrace(seconds) if self._monitor:
                self.snapshots.begin_stop(seconds, is_planned=False)
                self._monitor.ranks.shorten_grace(seconds)
            case events.KillBlockedRanks() if self._monitor:
                self._monitor.blocked.kill()

    def _start_ranks(self, order: Order) -> None:
        settings, attempt = self._settings.assigned(order.assignment), order.history.attempt
        if attempt and settings.ready_port is not None:  # in a pod, whose log outlives attempts
            head_output(attempt)
        if self._ports and settings.position.node == 0:
            self._ports.take(hold=settings.job.launch == LaunchMode.PER_RANK)
        inspection = self._preparation.inspection
        assert inspection, "only a node that is ready is told to run"
        host = self._store_host(order)
        try:
            self.code.install(order.history.revision)
            planned = launches(settings, self.code.workspace, inspection, order, host)
        except (SetupError, OSError) as error:
            self.handle(events.LaunchFailed(str(error)))
            return
        self.snapshots.begin_attempt(attempt, settings, host)
        self.outputs.begin_attempt(attempt, settings.position.node)
        for launch in planned:
            launch.env[SNAPSHOTS] = self.snapshots.rank_server.address
        if self._launched and order.warm_restart:
            planned[0].env[PROXY] = self._launched.address
        self._monitor = Monitor(
            attempt,
            settings,
            inspection,
            planned,
            self.reaper,
            self.client.send,
            self._on_change,
            lambda probed: self._release_standbys(probed, is_restart=attempt > 0),
        )

    def _store_host(self, order: Order) -> str:
        return (order.store and order.store.host) or self.client.host

    def _release_standbys(
        self, planned: Sequence[Launch], is_restart: bool
    ) -> Mapping[int | None, Child]:
        if not self._launched:
            return self.standbys.release(planned, is_restart)
        self.standbys.begin_attempt(self._next_attempt().launches, is_restart)
        return {}

    def _status(self) -> LocalStatus:
        preparation = self._preparation
        return LocalStatus(
            ranks=_ranks_status(self._monitor) if self._monitor else None,
            preparing=preparation.doing,
            unfit=preparation.unfit,
            hardware=preparation.inspection.hardware() if preparation.inspection else Hardware(),
            store=self._ports.offer if self._ports else None,
            is_warm=self.standbys.started_warm,
            workspace_version=self.code.workspace.version,
            has_standbys=self.standbys.is_warm,
            has_snapshots=self.snapshots.has_memory,
            written_files=self.outputs.written_files,
            revision=self.code.revision,
            code_problem=self.code.problem,
            code_conflicts=self.code.conflicts,
        )

    def _join(self) -> Join:
        join = replace(self._state.join(self._status(), time.monotonic()), dialled=self.client.host)
        self._sent_imports = None
        asyncio.get_running_loop().call_soon(self.snapshots.send_report)
        if not self._monitor:
            return join
        self._monitor.resend_states()
        return replace(join, progress=self._monitor.progress())

    @property
    def _busy_monitor(self) -> Monitor | None:
        return self._monitor if self._monitor and _is_busy(self._monitor) else None

    async def _stacks(self) -> Stacks:
        return await monitor.stacks() if (monitor := self._busy_monitor) else Stacks()

    def _next_attempt(self) -> NextAttempt:
        """What the standby pool should prepare for."""
        state, inspection = self._state, self._preparation.inspection
        order, monitor = state.order, self._busy_monitor
        if state.is_leaving or self._preparation.doing or not inspection:
            return NextAttempt()
        if not order.warm_restart:
            return NextAttempt(cold_reason="warmRestart is false")
        if monitor and state.has_run_out_of_memory:
            return NextAttempt(cold_reason="the job has run out of memory before")
        has_node = self._monitor is not None  # which is that of the latest attempt
        undecided = undecided_variables(state.election.policy.roster, state.position, has_node)
        if launched := self._launched:
            procs = self._settings.position.procs_per_node
            return NextAttempt(
                launched.next_launches(procs), launched.cold_reason, monitor, undecided
            )
        key = state.attempt, state.position, order.history.has_stepped, self.code.workspace.version
        if key != self._next_launches_key:
            self._next_launches_key, self._next_launches = key, []
            settings = replace(self._settings, position=state.position)
            with contextlib.suppress(SetupError, OSError):  # the attempt itself will report it
                self._next_launches = next_launches(
                    settings, self.code.workspace, inspection, order, self.client.host
                )
        return NextAttempt(self._next_launches, monitor=monitor, undecided=undecided)


def _is_busy(monitor: Monitor) -> bool:
    return not monitor.ranks.gone or monitor.gpu_check.is_running


def _ranks_status(monitor: Monitor) -> RanksStatus:
    return RanksStatus(
        is_busy=_is_busy(monitor),
        is_done=monitor.is_done,
        is_stopping=monitor.ranks.stopping,
        is_stuck=monitor.ranks.is_stuck,
        is_blocked=monitor.blocked.are_all,
        failure=monitor.failure,
        hidden_failure=monitor.hidden_failures.warning,
        lost_gpu=monitor.gpu_check.fault,
        exit_codes=monitor.exit_codes,
        finished_triage=monitor.finished_triage,
    )
