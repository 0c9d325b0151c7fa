"""The agent's decisions. No I/O: an event, the status and the time go in, and effects come out."""

from collections.abc import Iterator
from dataclasses import replace

from rankwise.agent.election import Election
from rankwise.agent.events import (
    Effect,
    Event,
    ForgetRanks,
    KillBlockedRanks,
    LaunchFailed,
    LeaseChecked,
    LimitGrace,
    LocalStatus,
    Log,
    RanksStatus,
    SendState,
    SetTriage,
    SitOut,
    StartRanks,
    StatusChanged,
    StopRanks,
    TerminationRequested,
    WriteTerminationMessage,
)
from rankwise.agent.process.ranks import STUCK_SECONDS
from rankwise.agent.settings import Settings
from rankwise.protocol.history import SUSPECT_FAILURES, History, Policy
from rankwise.protocol.identity import Assignment, NodePosition
from rankwise.protocol.messages import (
    Action,
    Dismissal,
    Join,
    NodeState,
    Order,
    Phase,
    TerminationMessage,
)
from rankwise.protocol.timing import fence_seconds
from rankwise.protocol.verdict import MESSAGE_BYTES, Cause, SecondaryFailure, Verdict
from rankwise.protocol.voters import Contact
from rankwise.text import one_line

_OUTCOMES = {Action.SUCCEED: Phase.SUCCEEDED, Action.FAIL: Phase.FAILED}
_NO_RANKS = RanksStatus()


class AgentState:
    """What one agent knows of its job, and what it does about each event.

    `Agent` feeds it and carries out its effects, and so does the simulation in the tests. It keeps
    to three rules, on which the coordinator relies:

    - An attempt is started at most once, and only when no process of an earlier one is left.
    - Once this agent or its coordinator may have been replaced, its ranks end within the policy's
      stop grace, however long a grace they had been given.
    - The termination message is written before ranks start, and after every order.
    """

    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        instance: str,
        now: float,
        contact: Contact | None = None,
    ) -> None:
        """`instance` is a random name that tells this agent from any other of the same index.

        `contact` is where this pod could run the coordinator, if that can move.
        """
        self._settings, self._instance = settings, instance
        self.election = Election(settings, policy, contact)
        # The pod's latest place in an attempt. Until it has had one, its index stands for its node.
        self.position, self.is_spare = settings.position, False
        self._assignment: Assignment | None = None  # the latest attempt's
        self._predecessor = settings.handover.predecessor
        self._following_since: float | None = None  # a coordinator with a quorum
        self._message = TerminationMessage(history=settings.handover.history.brief())
        # The latest order. Until one comes, this is what it would be.
        self.order = Order(
            Action.STOP,
            self._message.history,
            policy.stop_grace_seconds,
            policy.max_restarts,
            warm_restart=policy.warm_restart,
        )
        self.attempt = -1  # the latest that this agent has started, or has skipped
        self.has_run_out_of_memory = any(
            failure.cause == Cause.HOST_OUT_OF_MEMORY
            for failure in settings.handover.history.failures
        )
        self._own_failure: Verdict | None = None  # why the agent itself ended this attempt
        self._is_dismissed = False  # it has no place in the job any more
        self._last_contact = now
        self._kill_at: float | None = None  # for SIGKILL, once this agent may have been replaced

    @property
    def name(self) -> str:
        """What the log calls this pod."""
        pod = self._settings.position
        is_spare = self.is_spare or self.position.node >= self.position.nodes
        return f"spare pod {pod.node}" if is_spare else f"node {self.position.node}"

    @property
    def has_succeeded(self) -> bool:
        return self._message.outcome == Phase.SUCCEEDED

    @property
    def is_released(self) -> bool:
        return bool(self._message.is_released)

    @property
    def history(self) -> History:
        return self._message.history

    @property
    def is_leaving(self) -> bool:
        """Whether the agent will start no more ranks, and exit once it has none."""
        return bool(self._message.outcome or self.election.is_terminating or self._is_dismissed)

    def can_exit(self, status: LocalStatus) -> bool:
        ranks = status.ranks or _NO_RANKS
        return self.is_leaving and (not ranks.is_busy or ranks.is_stuck)

    def handle(self, event: Event, status: LocalStatus, now: float) -> list[Effect]:
        """Updates the state, and returns the effects in the order in which to carry them out."""
        match event:
            case Order():
                return [*self._follow(event, status, now), SendState()]
            case Dismissal():
                return [*self._accept_dismissal(event.reason, now), SendState()]
            case StatusChanged():
                return [*self._leave_if_unfit(status), SendState()]
            case TerminationRequested():
                return [*self._terminate(status.ranks), *self._keep_to_limit(now), SendState()]
            case LaunchFailed():
                self._own_failure = Verdict(Cause.SETUP, one_line(event.problem, MESSAGE_BYTES))
                return [SendState()]
            case LeaseChecked(is_held=True):
                self._last_contact = now
                self._forget_predecessor_in_time(now)
                return list(self._lift_limit())
            case _:
                return list(self._without_lease(status.ranks, now))

    def node_state(self, status: LocalStatus) -> NodeState:
        """All that the coordinator needs to know about this node."""
        ranks = status.ranks or _NO_RANKS
        failure = self._own_failure or ranks.failure
        grace = self._settings.job.pod_grace_seconds if self.election.is_terminating else 0
        return NodeState(
            attempt=self.attempt,
            busy=ranks.is_busy,
            done=ranks.is_done,
            failure=failure and self._settings.locate(failure),
            hidden_failure=ranks.hidden_failure and self._settings.locate(ranks.hidden_failure),
            leaving_in=grace if self.is_leaving else None,
            store=status.store,
            # Such a node stays until the attempt has its verdict, but must not begin another.
            preparing="it has lost a GPU" if ranks.lost_gpu else status.preparing,
            unfit=self._message.unfit or status.unfit,
            hardware=status.hardware,
            finished_triage=ranks.finished_triage,
            exit_codes=ranks.exit_codes,
            is_warm=status.is_warm,
            is_blocked=ranks.is_blocked,
            workspace_version=status.workspace_version,
            has_standbys=status.has_standbys,
            has_snapshots=status.has_snapshots,
            voters_version=voters.version if (voters := self.election.voters) else (),
            written_files=status.written_files,
            revision=status.revision,
            code_problem=status.code_problem,
            code_conflicts=status.code_conflicts,
        )

    def join(self, status: LocalStatus, now: float = 0.0) -> Join:
        """The first message on every new connection."""
        settings = self._settings
        return Join(
            node=settings.position.node,
            incarnation=settings.incarnation,
            instance=self._instance,
            state=self.node_state(status),
            history=self._message.history,
            machine=settings.machine,
            shape=(settings.position.nodes, settings.position.procs_per_node),
            predecessor=None if self._message.ran else self._predecessor,
            contact=self.election.contact,
            voters=self.election.voters,
            silent_seconds=self.election.silent_seconds(now),
            assignment=self._assignment,
        )

    def _follow(self, order: Order, status: LocalStatus, now: float) -> Iterator[Effect]:
        ranks = status.ranks or _NO_RANKS
        self.order = order
        self.election.note_order(order, now)
        if order.assignment and order.history.attempt >= self.history.attempt:
            self._assignment = order.assignment
        self._message = replace(
            self._message,
            outcome=self._message.outcome or _OUTCOMES.get(order.action),
            history=self._message.history.merge(order.history).brief(),
            message=order.message,
            progress=order.progress,
        )
        if failure := order.history.last_failure:
            self.has_run_out_of_memory |= failure.cause == Cause.HOST_OUT_OF_MEMORY
        yield from self._leave_if_ordered(order, status)
        if order.history.attempt > self.attempt and not ranks.is_busy:
            yield from self._begin_attempt(order)
        yield WriteTerminationMessage(self._message)
        if order.action == Action.RUN and self._position_in(order):
            yield from self._lift_limit()
            yield SetTriage(order.triage, order.is_urgent)
        else:
            yield from self._stop_as_ordered()
            yield from self._limit_grace(now) if order.is_cut_off else self._keep_to_limit(now)

    def _leave_if_ordered(self, order: Order, status: LocalStatus) -> Iterator[Effect]:
        history, lost_gpu = order.history, status.ranks and status.ranks.lost_gpu
        has_verdict = not history.is_open or history.attempt > self.attempt
        if order.asked_to_leave == self._instance:
            yield from self._leave_machine(status.unfit or _reason_to_move(order))
        elif lost_gpu and history.failures and has_verdict and not self.is_leaving:
            yield from self._leave_machine(lost_gpu)
        elif self._settings.position.node in order.released and not self._is_dismissed:
            self._is_dismissed, self._message = True, replace(self._message, is_released=True)
            yield Log("leaving the job, which has been scaled down")

    def _position_in(self, order: Order) -> NodePosition | None:
        own = self._settings.position
        return order.assignment.position_of(own.node) if order.assignment else own

    def _take_role(self, position: NodePosition | None, attempt: int) -> Iterator[Effect]:
        """Logs which node the pod runs, whenever that or the job's size is not as before."""
        pod, before = self._settings.position.node, None if self.is_spare else self.position
        if position != before:
            role = f"node {position.node} of {position.nodes}" if position else "a spare"
            yield Log(f"pod {pod} is {role} in attempt {attempt}")
        self.position, self.is_spare = position or self.position, position is None

    def _forget_predecessor_in_time(self, now: float) -> None:
        """A spare may never run ranks, and must not report its predecessor's loss for ever."""
        if not self.order.voters or self.order.is_cut_off:
            self._following_since = None
        elif self._following_since is None:
            self._following_since = now
        elif self.is_spare and now - self._following_since >= fence_seconds(
            self.election.policy.fence_grace
        ):
            self._predecessor = None

    def _begin_attempt(self, order: Order) -> Iterator[Effect]:
        self.attempt, self._own_failure = order.history.attempt, None
        yield ForgetRanks()
        if order.action != Action.RUN:
            return
        yield from self._take_role(position := self._position_in(order), self.attempt)
        if not position:
            yield SitOut(order)
            return
        if self.is_leaving:
            self._own_failure = Verdict(Cause.DISRUPTED, "was told to stop")
            return
        self._message = replace(self._message, ran=True)
        # Written first, in case the ranks get the whole container killed.
        yield WriteTerminationMessage(self._message)
        yield StartRanks(order)

    def _stop_as_ordered(self) -> Iterator[Effect]:
        yield StopRanks(self.order.grace, self.order.is_planned and not self._is_dismissed)
        if self.order.kills_blocked:
            yield KillBlockedRanks()

    @property
    def _stop_grace(self) -> float:
        order = self.order
        return order.grace if order.stop_grace is None else order.stop_grace

    def _limit_grace(self, now: float) -> Iterator[Effect]:
        """A coordinator that takes over waits no longer than the stop grace for these ranks."""
        if self._kill_at is None:
            self._kill_at = now + self._stop_grace
        yield from self._keep_to_limit(now)

    def _keep_to_limit(self, now: float) -> Iterator[Effect]:
        """Must follow every `StopRanks`, which may have extended the grace."""
        if self._kill_at is not None:
            yield LimitGrace(max(self._kill_at - now, 0))

    def _lift_limit(self) -> Iterator[Effect]:
        """Gives ranks their whole grace back, if this agent turns out not to be replaced."""
        if self._kill_at is None or self._is_dismissed or self.order.is_cut_off:
            return
        self._kill_at = None
        if self.order.action != Action.RUN:
            yield StopRanks(self.order.grace)

    def _accept_dismissal(self, reason: str, now: float) -> Iterator[Effect]:
        if self._kill_at is None or not self._is_dismissed:  # it is repeated at every new dial
            yield Log(f"leaving the job: {reason}")
        self._is_dismissed = True
        yield from self._stop_as_ordered()
        yield from self._limit_grace(now)

    def _terminate(self, ranks: RanksStatus | None) -> Iterator[Effect]:
        if not self.election.is_terminating:
            self.election.is_terminating = True
            verdict = Verdict(Cause.DISRUPTED, "was told to stop")
            yield from self._stop_without_order(
                ranks, verdict, self._settings.job.pod_grace_seconds
            )

    def _without_lease(self, ranks: RanksStatus | None, now: float) -> Iterator[Effect]:
        timeout = self._settings.coordinator_timeout
        if timeout is not None and now - self._last_contact > timeout and not self._is_dismissed:
            yield from self._accept_dismissal(f"no coordinator for {timeout:g} s", now)
            yield SendState()
        elif not self.election.is_hosting:  # such a pod goes by its coordinator's `is_cut_off`
            verdict = Verdict(
                Cause.NODE_LOST,
                "lost contact with the coordinator",
                secondary=SecondaryFailure.LOST_PEER,
            )
            if stop := list(self._stop_without_order(ranks, verdict, self._stop_grace)):
                yield from [*stop, SendState()]
            yield from self._limit_grace(now)

    def _stop_without_order(
        self, ranks: RanksStatus | None, verdict: Verdict, grace: float
    ) -> Iterator[Effect]:
        """Stops the ranks, and makes `verdict` the node's failure unless they had finished."""
        if not ranks or ranks.is_stopping:
            return
        if not ranks.is_done:
            self._own_failure = verdict
            yield Log(f"{self.name} {verdict.message}; stopping its ranks")
            yield StopRanks(grace, is_planned=verdict.cause == Cause.DISRUPTED)
        elif self.election.is_terminating:  # finished ranks may have left processes behind
            yield StopRanks(grace)

    def _leave_if_unfit(self, status: LocalStatus) -> Iterator[Effect]:
        if status.unfit and status.unfit.is_disruption:
            yield from self._leave_machine(status.unfit)
        elif status.ranks and status.ranks.is_stuck:
            message = f"has a process that outlived SIGKILL by {STUCK_SECONDS:.0f} s"
            yield from self._leave_machine(Verdict(Cause.NODE_LOST, message))

    def _leave_machine(self, reason: Verdict) -> Iterator[Effect]:
        """Ends this pod, so that the operator puts its replacement on another machine."""
        self._is_dismissed = True
        if not self._message.unfit:
            self._message = replace(self._message, unfit=self._settings.locate(reason))
            yield Log(f"{self.name} leaves its machine: {reason.message}")
            yield WriteTerminationMessage(self._message)


def _reason_to_move(order: Order) -> Verdict:
    """Why the coordinator has asked this agent to leave its machine."""
    failure, blamed = order.history.last_failure, order.blamed_failures or SUSPECT_FAILURES
    if order.history.swapped_nodes and not order.history.failure_to_recover_from:
        return Verdict(Cause.NODE_LOST, "was slower than its peers for slowMachineSeconds")
    if failure and failure.cause == Cause.GPU_FAULT:
        return Verdict(Cause.GPU_FAULT, "had a GPU fault")
    what = f"{blamed} failures in a row" if blamed > 1 else "a failure that spent the last restart"
    return Verdict(Cause.NODE_LOST, f"was to blame for {what}")
