"""The coordinator's decisions. No I/O: events and the time go in, the order and report come out."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from rankwise.coordinator.attempt import Attempt, AttemptPlan
from rankwise.coordinator.membership import Member, Membership
from rankwise.coordinator.phases import TRANSITIONS, CoordinatorPhase
from rankwise.coordinator.progress import ProgressTracker
from rankwise.coordinator.recovery import Recovery
from rankwise.coordinator.snapshots.planner import STEP_SHARE_OF_GRACE, PlannedStop, SnapshotPlanner
from rankwise.coordinator.work import Warnings, WorkLedger
from rankwise.diagnosis.blame import blame, finalize
from rankwise.protocol.config import JobConfig
from rankwise.protocol.history import PROGRESS_SECONDS, STEADY_SECONDS, History, Policy
from rankwise.protocol.identity import Assignment
from rankwise.protocol.messages import (
    PREPARING,
    Action,
    Join,
    NodeState,
    Order,
    Phase,
    Report,
    Silence,
)
from rankwise.protocol.progress import Progress, ProgressSample
from rankwise.protocol.queries import NodeView
from rankwise.protocol.rank_state import RankState
from rankwise.protocol.snapshots import SnapshotReport
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.protocol.work import Work
from rankwise.text import count, name_nodes

_ANY_JOB = JobConfig(command=())


class Coordinator:
    """A job's state machine: it starts attempts, gives each failed one a verdict, and ends the job.

    `Server` calls one method for each event, and then sends whatever has changed in `order()` to
    the agents and in `report()` to the operator. `phases.py` has the phases and their transitions.
    There is an attempt in the phases RUNNING, TRIAGE and STOPPING, and an outcome in FINISHED.

    Two things must stay true. An attempt starts only when no rank of an earlier one can be alive,
    and each failed attempt is counted exactly once.
    """

    def __init__(
        self,
        nodes: int,
        policy: Policy,
        history: History,
        procs: int = 1,
        epoch: float = 0.0,
        replaces_pods: bool = False,
        node_timeout: float | None = None,
        job: JobConfig = _ANY_JOB,
    ) -> None:
        """Every `now` counts seconds from `epoch`, the Unix time at which this was made.

        `replaces_pods` says that an operator will replace a pod that leaves its machine.
        `node_timeout` is how long to wait for a missing node, where nobody else limits that.
        """
        self.phase = CoordinatorPhase.WAITING
        self.policy, self.history = policy, history
        self.outcome: Report | None = None
        self.is_suspending = False  # the operator is stopping the pods, so that is no disruption
        self.nodes, self.procs = nodes, procs
        self._replaces_pods, self._node_timeout = replaces_pods, node_timeout
        self._running_at = 0.0  # when an attempt was last seen running
        self._members = Membership(nodes, procs)
        self._attempt: Attempt | None = None
        self._setup_failure: Verdict | None = None  # why some node can never be ready
        self._tracker = ProgressTracker()
        self._recovery = Recovery(epoch)
        self.warnings = Warnings()
        self._ledger = WorkLedger(self.warnings, bool(job.resume_args), bool(job.checkpoint))
        self.snapshots = SnapshotPlanner(job.checkpoint, self.warnings)
        self._observed_at = 0.0  # when the operator was last heard from
        self._fence_grace = policy.fence_grace  # which no edit lowers
        # These three are worked out only on each tick, since they look at every node.
        self.progress: Progress | None = None
        self._silences: tuple[Silence, ...] = ()
        self._is_cut_off = False

    # Events

    def join(self, join: Join, now: float) -> str | None:
        """Admits an agent, or returns the reason why not."""
        if refusal := self._members.refusal(join):
            return refusal
        was_complete = self._members.is_complete
        if former := self._members.admit(join, now):
            self._note_replacement(former, join)
        if self._members.is_complete and not was_complete:
            self._recovery.take_over(self._members[0].join.predecessor, self.policy, now)
        if self.phase == CoordinatorPhase.WAITING:
            self.history = self.history.merge(join.history)
        if attempt := self._running_attempt:
            attempt.hangs.forget(join.node)
        if join.progress:
            self.observe(join.node, join.progress, now)
        self.update(join.node, join.state, now)
        return None

    def update(self, node: int, state: NodeState, now: float) -> None:
        self._members.set_state(node, state, now)
        attempt = self._attempt
        if attempt and self._is_participant(node) and state.attempt == attempt.plan.number:
            attempt.update(node, state, now)
        if state.unfit and not state.unfit.is_disruption:
            self._setup_failure = self._setup_failure or state.unfit
        self._advance(now)

    def observe(self, node: int, message: ProgressSample | RankState, now: float) -> None:
        """Takes news of a node's ranks, which is acted on at the next tick."""
        if message.attempt != self.history.attempt or not self.history.is_open:
            return
        if isinstance(message, ProgressSample):
            self._tracker.update(node, message, now)
            if message.step is not None and not self.history.has_stepped:
                self.history = replace(self.history, has_stepped=True)
        elif attempt := self._running_attempt:
            attempt.hangs.update(node, message, now)

    def observe_snapshots(self, node: int, report: SnapshotReport) -> None:
        if self._is_participant(node):
            self.snapshots.update(node, report)

    def advance_snapshots(self, now: float) -> None:
        """Acts on the snapshot reports so far. It looks at every node, so call it once for many."""
        if not (attempt := self._attempt) or not self.snapshots.is_active:
            return
        if self.phase == CoordinatorPhase.STOPPING:
            self.snapshots.stop(self._plan_stop(attempt, now))
        self.snapshots.advance(now)
        work = self.history.work.merge(Work(checkpoint=self.snapshots.checkpoint))
        if work != self.history.work:
            self.history = replace(self.history, work=work)

    def heartbeat(self, node: int, now: float) -> None:
        self._members[node].last_contact = now

    def observer_heartbeat(self, now: float) -> None:
        self._observed_at = now

    def disconnect(self, node: int) -> None:
        """A running attempt goes on, since the agent will dial again. A new one waits for it.

        The server hangs up on an agent that has been silent for a whole lease.
        """
        self._members.mark_unready(node)
        if self.phase == CoordinatorPhase.STOPPING:
            self.snapshots.stop(None)  # a last snapshot needs every node

    def request_restart(self, now: float) -> bool:
        """Stops a healthy attempt and starts the next, with no verdict and no restart spent.

        Returns False, and does nothing, if there is no such attempt or it has begun to finish.
        """
        attempt = self._attempt
        if not attempt or self.phase != CoordinatorPhase.RUNNING or attempt.participants.done:
            return False
        self._begin_stopping(attempt)
        self._advance(now)
        return True

    def tick(self, now: float) -> None:
        """Acts on whatever depends on time. Call it several times a second."""
        self._fence_grace, self._is_cut_off = max(self._fence_grace, self.policy.fence_grace), False
        if attempt := self._attempt:
            self._check_leases(attempt, now)
            self._check_own_lease(attempt, now)
            if self.phase != CoordinatorPhase.STOPPING:
                self._credit_progress(attempt, now)
            self.history = self._ledger.update(self.history, self._tracker.combined, now)
            if self.phase == CoordinatorPhase.RUNNING:
                self._look_for_hang(attempt, now)
        self._advance(now)
        self.advance_snapshots(now)
        self._give_up_on_missing_nodes(now)
        is_stepping = self._running_attempt is not None and not self.stall
        self.progress = self._progress(now, is_stepping)
        self._silences = self._members.silences(now)

    # What it tells others

    def order(self) -> Order:
        """What every agent is to do, subject to `applies_to`."""
        attempt, policy = self._attempt, self.policy
        order = functools.partial(
            Order,
            history=self.history.brief(),
            grace=policy.stop_grace_seconds,
            stop_grace=policy.stop_grace_seconds,
            is_cut_off=self._is_cut_off,
            max_restarts=policy.max_restarts,
            warm_restart=policy.warm_restart,
            protects_checkpoints=policy.protect_checkpoints,
            asked_to_leave=self._members.asked_to_leave,
        )
        if outcome := self.outcome:
            action = Action.SUCCEED if outcome.phase == Phase.SUCCEEDED else Action.FAIL
            return order(action, message=outcome.message, progress=outcome.progress)
        if not attempt:
            return order(Action.STOP)
        if self.phase == CoordinatorPhase.STOPPING:
            return order(
                Action.STOP,
                grace=attempt.fence.grace,
                kills_blocked=attempt.is_grace_useless,
                is_planned=attempt.is_stop_planned,
            )
        return order(
            Action.RUN,
            assignment=attempt.plan.assignment,
            store=attempt.plan.store,
            p2p_limitation=attempt.plan.p2p_limitation,
            resumes=attempt.plan.resumes,
            triage=attempt.triage.step,
            is_urgent=attempt.hangs.is_urgent,
        )

    def applies_to(self, order: Order, node: int) -> bool:
        """An agent that replaces one whose ranks had finished must not run them again."""
        return order.action != Action.RUN or self._is_participant(node)

    def report(self) -> Report:
        if self.outcome:
            return self.outcome
        report = functools.partial(
            Report,
            message=self._describe(),
            history=self.history,
            progress=self.progress,
            assignment=self._attempt.plan.assignment if self._attempt else None,
            warnings=tuple(self.warnings.values()),
        )
        if self._running_attempt:
            return report(Phase.RUNNING, is_stalled=bool(self.stall))
        phase = Phase.PENDING if self.history.attempt < 0 else Phase.RESTARTING
        reason = PREPARING if not self._attempt and self._members.is_running_prepare else None
        return report(phase, silences=self._silences, waiting_reason=reason)

    def view(self, node: int, is_connected: bool) -> NodeView:
        """One node, as `rankwise status` shows it."""
        if not (member := self._members.get(node)):
            return NodeView(node)
        attempt, state = self._attempt, member.state
        view = NodeView(node, is_connected, state.hardware.gpus, state.preparing)
        if not (attempt and state.busy):
            return view
        ranks = range(node * self.procs, (node + 1) * self.procs)
        return replace(view, activities=tuple(map(attempt.hangs.activity_of, ranks)))

    @property
    def members(self) -> Mapping[int, Member]:
        return self._members

    @property
    def stall(self) -> Verdict | None:
        return attempt.stall if (attempt := self._running_attempt) else None

    def has_ranks_on(self, nodes: Collection[int]) -> bool:
        return self._attempt is not None and not self._attempt.fence.live.isdisjoint(nodes)

    def _describe(self) -> str:
        if not (attempt := self._attempt):
            if self._members.are_ready:
                return self._recovery.reason_to_wait(self.history)
            return self._members.reason_to_wait()
        number, fence = attempt.plan.number, attempt.fence
        if self.phase == CoordinatorPhase.STOPPING:
            message = f"stopping attempt {number} on {name_nodes(fence.live)}"
            if self._tracker.is_saving:
                message += ", once the script has finished saving"
            elif self.snapshots.is_finishing:
                message += ", once the ranks have finished their step and saved it"
            silent = fence.live & fence.unreachable
            return f"{message}; no word from {name_nodes(silent)}" if silent else message
        if attempt.stall:
            return f"attempt {number} has stalled: {attempt.stall.with_hint}"
        running = f"attempt {number} is running on {count(attempt.plan.assignment.nodes, 'node')}"
        return f"{running}; {attempt.wait.text}" if attempt.wait.text else running

    # Transitions

    def _advance(self, now: float) -> None:
        """Makes every transition that is due. They are listed in the order in which they chain."""
        is_waiting = self.phase == CoordinatorPhase.WAITING
        if is_waiting and self.history.is_open and self._members.is_complete:
            self._inherit_attempt(now)
        if attempt := self._running_attempt:
            self._check_running(attempt, now)
        if self._attempt and self.phase == CoordinatorPhase.STOPPING:
            self._attempt.fence.extend_grace(self.policy.stop_grace_seconds)  # it may be edited
            if not self._attempt.fence.live:
                self._end_attempt(self._attempt, now)
        if self.phase == CoordinatorPhase.WAITING and not self.history.is_open:
            self._revise_last_verdict(now)
        if self.phase == CoordinatorPhase.WAITING and not self.history.is_open:
            self._start_attempt_if_due(now)

    def _enter(self, phase: CoordinatorPhase) -> None:
        assert phase in TRANSITIONS[self.phase], f"{self.phase} cannot lead to {phase}"
        self.phase = phase

    def _start_attempt_if_due(self, now: float) -> None:
        if failure := self._setup_failure:
            self.history = self.history.record(failure)
            self._finish(Phase.FAILED, f"the job cannot start: {failure.with_hint}", now)
        elif self._members.are_ready and self._recovery.may_restart(self.history, now):
            self.history = replace(self.history, attempt=self.history.attempt + 1)
            self._attempt = self._new_attempt(now)
            self._tracker.begin_attempt(now)
            self._ledger.begin_attempt(self.history)
            machines = {node: member.join.machine for node, member in self._members.items()}
            self.snapshots.begin_attempt(
                self.history.attempt, machines, self.history.work.checkpoint
            )
            self._enter(CoordinatorPhase.RUNNING)

    def _inherit_attempt(self, now: float) -> None:
        """Takes over the attempt that an earlier coordinator started, only to stop it."""
        attempt = self._attempt = self._new_attempt(now)
        attempt.is_inherited = True
        attempt.add_failure(0, self._members[0].lost("the coordinator was replaced"), now)
        for node, member in self._members.items():
            if predecessor := member.join.predecessor:
                attempt.participants.instances[node] = None
                attempt.lose_node(node, predecessor.verdict, None if predecessor.gone else now)
            elif member.state.attempt == attempt.plan.number:
                attempt.update(node, member.state, now)
            elif not member.state.busy:
                attempt.fence.mark_gone(node)
        self._begin_stopping(attempt)

    def _check_running(self, attempt: Attempt, now: float) -> None:
        if attempt.participants.are_all_done:
            self._succeed(attempt, now)
        elif attempt.triage.has_failures:
            if self.phase == CoordinatorPhase.RUNNING:
                self._enter(CoordinatorPhase.TRIAGE)
            if attempt.triage.advance(now, attempt.fence.live, self._tracker.has_stepped):
                self._begin_stopping(attempt)

    def _begin_stopping(self, attempt: Attempt) -> None:
        attempt.fence.extend_grace(self.policy.stop_grace_seconds)
        self._enter(CoordinatorPhase.STOPPING)

    def _end_attempt(self, attempt: Attempt, now: float) -> None:
        """Once no rank is left: picks the verdict and counts it, if anything has failed."""
        verdict = attempt.triage.verdict(attempt.hangs)
        if attempt.participants.are_all_done and not verdict:  # just as a restart was requested
            self._succeed(attempt, now)
            return
        self._record_recovery(attempt, now)
        self.advance_snapshots(now)
        self.snapshots.end_attempt(verdict)
        sample, is_whole = self._tracker.combined, not attempt.is_inherited
        self.history = self._ledger.end_attempt(self.history, sample, is_whole, self.snapshots.step)
        self.history = self._tracker.end_attempt(self.history, now)
        if verdict and verdict.is_disruption and self.is_suspending:
            verdict = None
        if verdict:
            verdict = finalize(self._locate(verdict, attempt), attempt.plan.assignment.world_size)
            self._recovery.note_failure(attempt, now)
            if excused := self._excuse(verdict):
                self.history = self.history.record(excused)
            else:
                self._count_failure(verdict, attempt.participants.exit_codes, now)
        else:
            self.history = self.history.stop_without_failure()
        if self.phase == CoordinatorPhase.STOPPING:
            self._attempt = None
            self._enter(CoordinatorPhase.WAITING)
            if verdict:
                self._move_node_if_suspect(verdict, attempt)

    def _excuse(self, verdict: Verdict) -> Verdict | None:
        """The verdict with a hint, if it is for something that the next attempt will do without."""
        if self.snapshots.unusable and not verdict.is_node_failure:
            hint = "the next attempt goes back to an earlier state; this spends no restart"
            return replace(verdict, hint=hint)
        return self._ledger.excuse(self.history, verdict, self._tracker.combined)

    def _count_failure(self, verdict: Verdict, exit_codes: Iterable[int], now: float) -> None:
        """Spends a restart or a disruption on the verdict, or fails the job if there is none."""
        self.history = self.history.record(verdict)
        if reason := self.history.reason_not_to_retry(verdict, self.policy, exit_codes):
            self._finish(Phase.FAILED, f"{reason}: {verdict.with_hint}", now)
        else:
            self.history = self.history.spend(verdict)

    def _revise_last_verdict(self, now: float) -> None:
        """Counts an eviction as the job's own failure, if the job turns out to have caused it.

        An agent cannot tell why its pod is told to stop. The operator can, and tells the new pod.
        """
        last = self.history.failure_to_recover_from
        if not last or last.cause != Cause.DISRUPTED or not self._members.is_complete:
            return
        known = self._members[last.node_index or 0].join.predecessor
        if known and not known.verdict.is_disruption and last.attempt == known.attempt:
            self.history = self.history.retract()
            self._count_failure(replace(known.verdict, time=last.time), (), now)

    def _give_up_on_missing_nodes(self, now: float) -> None:
        """Fails a job that has waited `node_timeout` for a node, and has no ranks elsewhere."""
        timeout, attempt = self._node_timeout, self._attempt
        if self._running_attempt:
            self._running_at = now
        if timeout is None or self.outcome or now - self._running_at < timeout:
            return
        members = self._members.items()
        present = {node for node, member in members if now - member.last_contact < timeout}
        if (missing := set(range(self.nodes)) - present) and not self.has_ranks_on(present):
            message = f"no word from {name_nodes(missing)} for {timeout:g} s"
            if attempt and (verdict := attempt.triage.verdict(attempt.hangs)):
                world_size = attempt.plan.assignment.world_size
                self.history = self.history.record(finalize(verdict, world_size))
            hint = "check that rankwise-worker runs there and can reach node 0"
            self._finish(Phase.FAILED, f"{message}; {hint}", now)

    def _succeed(self, attempt: Attempt, now: float) -> None:
        self._record_recovery(attempt, now)
        self.advance_snapshots(now)
        self.history = self._ledger.end_attempt(self.history, self._tracker.combined, True)
        message = "every rank exited with code 0"
        if hidden := blame(verdict for _, verdict in sorted(attempt.triage.hidden.items())):
            hidden = finalize(hidden, attempt.plan.assignment.world_size)
            message += f"; warning: a wrapper hid a failure ({hidden.cause}): {hidden}"
        self._finish(Phase.SUCCEEDED, message, now)

    def _finish(self, phase: Phase, message: str, now: float) -> None:
        progress = self._progress(now, is_stepping=True)
        warnings = tuple(self.warnings.values())
        self._attempt = None
        self.outcome = Report(phase, message, self.history, progress, warnings=warnings)
        self._enter(CoordinatorPhase.FINISHED)

    # Helpers for the events and transitions above

    @property
    def _running_attempt(self) -> Attempt | None:
        """The attempt, as long as its ranks have not been told to stop."""
        return self._attempt if self.phase != CoordinatorPhase.STOPPING else None

    def _progress(self, now: float, is_stepping: bool) -> Progress | None:
        progress = self._tracker.progress(self.history, now, is_stepping)
        return progress and replace(progress, snapshot_step=self.snapshots.snapshot_step)

    def _plan_stop(self, attempt: Attempt, now: float) -> PlannedStop | None:
        if not attempt.is_stop_planned:
            return None
        participants = attempt.participants
        leaving = participants.instances.keys() if self.is_suspending else participants.terminating
        return PlannedStop(now + STEP_SHARE_OF_GRACE * attempt.fence.grace, leaving)

    def _new_attempt(self, now: float) -> Attempt:
        plan = AttemptPlan(
            number=self.history.attempt,
            assignment=Assignment(self.nodes, self.procs),
            store=self._members.store(),
            p2p_limitation=self._members.p2p_limitation(),
            resumes=self._ledger.resumes(self.history),
        )
        members = self._members.items()
        return Attempt(plan, {node: member.join.instance for node, member in members}, now)

    def _is_participant(self, node: int) -> bool:
        return self._attempt is not None and _takes_part(self._members[node], self._attempt)

    def _note_replacement(self, former: Member, successor: Join) -> None:
        """A new agent has joined for a node. If the former one had ranks, that node is lost."""
        attempt, known = self._attempt, successor.predecessor
        if not attempt or not _takes_part(former, attempt):
            return
        verdict = known.verdict if known else former.lost("another agent took its place")
        last_contact = None if known and known.gone else former.last_contact
        attempt.lose_node(successor.node, former.state.unfit or verdict, last_contact)
        if successor.node not in attempt.participants.done:
            attempt.note_interruption(former.last_contact)

    def _check_leases(self, attempt: Attempt, now: float) -> None:
        for node in attempt.fence.live - attempt.fence.unreachable:
            member = self._members[node]
            if now - member.last_contact >= LEASE_SECONDS:
                verdict = member.state.unfit or member.lost(f"silent for {LEASE_SECONDS:.0f} s")
                attempt.lose_contact(node, verdict, member.last_contact)
        attempt.fence.expire(now, self._fence_grace)

    def _check_own_lease(self, attempt: Attempt, now: float) -> None:
        """Stops the attempt if the operator may have replaced this coordinator's pod.

        That is so once both the operator and some node have been silent for a lease. It matters
        even if that node had finished, since a new coordinator would run its ranks again.
        """
        if not self._replaces_pods or now - self._observed_at < LEASE_SECONDS:
            return
        if missing := self._members.first_missing(now):
            self._is_cut_off = True
            if self.phase == CoordinatorPhase.RUNNING and not attempt.triage.has_failures:
                message = f"silent for {LEASE_SECONDS:.0f} s, and so was the operator"
                attempt.triage.add_lost_node(missing.join.node, missing.lost(message))
                attempt.note_interruption(now)

    def _credit_progress(self, attempt: Attempt, now: float) -> None:
        """Resets the back-off, and later the count of disruptions, once an attempt runs well."""
        if now - attempt.started >= PROGRESS_SECONDS:
            # This much time counts as progress by itself, since no probe may see the steps.
            self.history = replace(self.history, disruptions=0, streak=0, has_stepped=True)
        elif self.history.streak and self._tracker.combined.stepping >= STEADY_SECONDS:
            self.history = replace(self.history, streak=0)
        self._record_recovery(attempt, now)

    def _record_recovery(self, attempt: Attempt, now: float) -> None:
        """A job is back at its first step, or at its ranks' start if it turns out to show none."""
        back_at = self._tracker.first_step_at
        shows_no_steps = attempt.participants.are_all_done or (
            now - attempt.started >= PROGRESS_SECONDS and not self.history.stepping_seconds
        )
        if back_at is None and shows_no_steps:
            back_at = attempt.started
        self.history = self._recovery.record(self.history, attempt, back_at)

    def _look_for_hang(self, attempt: Attempt, now: float) -> None:
        hangs, timeout = attempt.hangs, self.policy.hang_timeout_seconds
        hangs.note_progress(progress := self._tracker.combined, now)
        attempt.wait.update(progress, hangs.states, now)
        # A node that is out of touch may have moved on since, so that time does not count.
        unfinished = attempt.fence.live - attempt.participants.done
        known_until = min((self._members[node].last_contact for node in unfinished), default=now)
        stall = hangs.stall(known_until)
        attempt.stall = stall and self._locate(stall, attempt)
        if hang := hangs.deadlock(known_until) or (timeout and hangs.stall(known_until, timeout)):
            attempt.add_failure(None, hang, now)

    def _locate(self, verdict: Verdict, attempt: Attempt) -> Verdict:
        """Adds the node and the machine to a verdict on a hang. Agents do so for any other."""
        if verdict.rank is None or not verdict.is_hang_or_deadlock:
            return verdict
        node = attempt.hangs.node_of(verdict.rank)
        node = verdict.rank // self.procs if node is None else node
        return replace(verdict, node_index=node, node_name=self._members[node].join.machine)

    def _move_node_if_suspect(self, verdict: Verdict, attempt: Attempt) -> None:
        """Asks a node to leave a machine that has a GPU fault, or on which it keeps failing."""
        if not self._replaces_pods or (node := verdict.node_index) is None:
            return
        has_other_machine = len({member.join.machine for member in self._members.values()}) > 1
        is_suspect = verdict.cause == Cause.GPU_FAULT or (
            has_other_machine and self.history.suspect
        )
        if is_suspect and node in self._members and _takes_part(self._members[node], attempt):
            self._members.ask_to_leave(node)


def _takes_part(member: Member, attempt: Attempt) -> bool:
    return attempt.participants.instances[member.join.node] == member.join.instance
