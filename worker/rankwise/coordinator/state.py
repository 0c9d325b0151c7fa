"""The coordinator's decisions. No I/O: events and the time go in, and its state changes."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from rankwise.coordinator import announcements
from rankwise.coordinator.accounts import Accounts
from rankwise.coordinator.attempt import Attempt, AttemptPlan
from rankwise.coordinator.ending import Ending
from rankwise.coordinator.membership import Membership
from rankwise.coordinator.phases import TRANSITIONS, CoordinatorPhase
from rankwise.coordinator.pods import Pods
from rankwise.coordinator.revisions import Revisions
from rankwise.coordinator.snapshots.planner import SnapshotPlanner
from rankwise.coordinator.work import Warnings, WorkLedger
from rankwise.diagnosis.blame import blame, finalize
from rankwise.protocol.config import JobConfig
from rankwise.protocol.history import History, Policy
from rankwise.protocol.identity import Assignment
from rankwise.protocol.messages import (
    Action,
    Join,
    NodeState,
    Order,
    Phase,
    Report,
    Succession,
    Welcome,
)
from rankwise.protocol.progress import Progress, ProgressSample
from rankwise.protocol.rank_state import RankState
from rankwise.protocol.revisions import Revision
from rankwise.protocol.snapshots import SnapshotOrder, SnapshotReport
from rankwise.protocol.verdict import Cause, Verdict
from rankwise.protocol.voters import Contact
from rankwise.protocol.work import Work
from rankwise.text import name_nodes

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
        contact: Contact | None = None,
        former: Contact | None = None,
        succession: Succession | None = None,
    ) -> None:
        """Every `now` counts seconds from `epoch`, the Unix time at which this was made.

        `replaces_pods` says that an operator will replace a pod that leaves its machine.
        `node_timeout` is how long to wait for a missing node, where nobody else limits that.
        `contact` is its own pod, if it can move to another. The policy then has the job's size.
        `former` is the coordinator that this pod has followed, and `succession` its last message.
        """
        self.phase = CoordinatorPhase.WAITING
        self.procs, self.policy = procs, policy
        self.attempt: Attempt | None = None
        self.outcome: Report | None = None
        self.is_suspending = False  # the operator is stopping the pods, so that is no disruption
        self.successor: Contact | None = None  # once it has resigned
        self.succession: Succession | None = None  # what that successor is told
        self._was_handed_over = succession is not None
        self.warnings = Warnings()
        self.pods = Pods(nodes, procs, contact, succession)
        ledger = WorkLedger(self.warnings, bool(job.resume_args), bool(job.checkpoint))
        history = replace(history, has_stepped=True) if job.takes_over else history
        self.accounts = Accounts(history, ledger, epoch)
        self.revisions = Revisions(self.members)
        self.ending = Ending(self.members, self.accounts, self.revisions, self.warnings)
        self.snapshots = SnapshotPlanner(job.checkpoint, self.warnings)
        self._job, self._replaces_pods, self._node_timeout = job, replaces_pods, node_timeout
        self._running_at = 0.0  # when an attempt was last seen running
        self._waiting_in: object = None  # the situation in which no attempt could start this tick
        self._fence_grace = policy.fence_grace  # which no edit lowers
        self.overview = announcements.Overview()
        self.follow(policy)
        self.pods.takeover.former = former
        if succession:
            self._take_over_from(succession)

    @property
    def history(self) -> History:
        return self.accounts.history

    @property
    def members(self) -> Membership:
        return self.pods.members

    @property
    def running_attempt(self) -> Attempt | None:
        """The attempt, as long as its ranks have not been told to stop."""
        return self.attempt if self.phase != CoordinatorPhase.STOPPING else None

    @property
    def stall(self) -> Verdict | None:
        attempt = self.running_attempt
        return attempt.stall if attempt and not attempt.participants.are_all_done else None

    @property
    def has_stepped_down(self) -> bool:
        """Whether another coordinator has taken its place, or is about to. It then does nothing."""
        return not self.outcome and (self.successor is not None or self.pods.quorum.is_deposed)

    # Events

    def follow(self, policy: Policy) -> None:
        """Takes a copy of the policy, from this pod's file or any agent's. The newest counts."""
        self.policy = self.policy.merge(policy)
        self._fence_grace = max(self._fence_grace, self.policy.fence_grace)
        self.revisions.note(policy.revision)
        if self.pods.contact and policy.roster and self.policy.roster:
            self.pods.roster = self.policy.roster
            self.pods.add_vacancies(policy.roster.vacancies, self.attempt)
        if policy.history:
            self._learn(policy.history)

    def join(self, join: Join, now: float) -> str | None:
        """Admits an agent, or returns the reason why not."""
        if refusal := self.members.refusal(join):
            return refusal
        self.pods.join(join, self.attempt, now)
        self._learn(join.history)
        if (attempt := self.running_attempt) and (node := attempt.nodes.get(join.node)) is not None:
            attempt.hangs.forget(node)
        if join.progress:
            self.observe(join.node, join.progress, now)
        self.update(join.node, join.state, now)
        return None

    def update(self, pod: int, state: NodeState, now: float) -> None:
        if state.revision != self.members[pod].state.revision:
            self._waiting_in = None
        self.members.set_state(pod, state, now)
        self.revisions.note(state.revision)
        self.ending.note(pod, state.written_files)
        attempt, node = self.attempt, self.node_of(pod)
        if attempt and node is not None and state.attempt == attempt.plan.number:
            attempt.update(node, state, now)
        self._advance(now)

    def observe(self, pod: int, message: ProgressSample | RankState, now: float) -> None:
        """Takes news of a pod's ranks, which is acted on at the next tick."""
        if message.attempt != self.history.attempt or not self.history.is_open:
            return
        node = self.attempt.nodes.get(pod, pod) if self.attempt else pod
        if isinstance(message, ProgressSample):
            self.accounts.note_sample(node, message, now)
        elif attempt := self.running_attempt:
            attempt.hangs.update(node, message, now)

    def observe_snapshots(self, pod: int, report: SnapshotReport) -> None:
        if (node := self.node_of(pod)) is not None:
            self.snapshots.update(node, report)
        elif self.attempt and pod not in self.attempt.nodes:
            self.snapshots.update_spare(pod, report)

    def advance_snapshots(self, now: float) -> None:
        """Acts on the snapshot reports so far. It looks at every node, so call it once for many."""
        if not (attempt := self.attempt) or not self.snapshots.is_active:
            return
        self.snapshots.set_spares(self.pods.idle_machines(attempt))
        if self.phase == CoordinatorPhase.STOPPING:
            self.snapshots.stop(attempt.planned_stop(self.is_suspending, now))
        self.snapshots.advance(now)
        work = self.history.work.merge(Work(checkpoint=self.snapshots.checkpoint))
        if work != self.history.work:
            self.accounts.history = replace(self.history, work=work)

    def heartbeat(self, pod: int, now: float, stamp: float | None = None) -> None:
        """`stamp` is that of the latest echo which the agent has had."""
        member = self.members[pod]
        member.last_contact = now
        member.confirmed = now if stamp is None else max(member.confirmed, stamp)

    def observer_heartbeat(self, stamp: float) -> None:
        self.pods.observed_at = max(self.pods.observed_at, stamp)

    def disconnect(self, pod: int) -> None:
        """A running attempt goes on, since the agent will dial again. A new one waits for it.

        The server hangs up on an agent that has been silent for a whole lease.
        """
        self.members.disconnect(pod)
        if self.phase == CoordinatorPhase.STOPPING and self.node_of(pod) is not None:
            self.snapshots.stop(None)  # a last snapshot needs every node

    def step_down(self) -> None:
        """Gives way to a coordinator with a better claim."""
        self.pods.quorum.is_deposed = True

    def tick(self, now: float) -> None:
        """Acts on whatever depends on time. Call it several times a second."""
        self._fence_grace, is_cut_off = max(self._fence_grace, self.policy.fence_grace), False
        if attempt := self.attempt:
            self.pods.check_leases(attempt, self._fence_grace, now)
            is_cut_off = self._stop_if_cut_off(attempt, now)
            sample = self.accounts.tracker.combined
            if self.phase != CoordinatorPhase.STOPPING:
                self.accounts.credit_progress(attempt, sample, now)
            self.accounts.history = self.accounts.ledger.update(self.history, sample, now)
            if self.phase == CoordinatorPhase.RUNNING and not attempt.participants.are_all_done:
                known_until = self.pods.last_heard_all(attempt, now)
                attempt.look_for_hang(sample, known_until, self.policy.hang_timeout_seconds, now)
                attempt.slow.update(self.accounts.tracker.samples, now)
                self._resize_if_due(attempt, now)
                self._swap_if_slow(attempt, now)
        self._waiting_in = None
        self._advance(now)
        self.advance_snapshots(now)
        self._give_up_on_missing_nodes(now)
        if not self.outcome and not self.has_stepped_down:
            self.pods.choose_voters(now)
            if not self.pods.setup_failure():
                self.pods.dismiss_unfit_pod()
        progress = self._progress(now, self.running_attempt is not None and not self.stall)
        self.overview = announcements.overview(self, progress, is_cut_off, now)

    # What it tells others

    def welcome(self, incarnation: int, own_policy: Policy, now: float) -> Welcome:
        """Its claim to the job. `own_policy` is from its pod's file, which may appoint it."""
        roster, own = own_policy.roster, self.pods.own
        is_appointed = self._was_handed_over or (roster is not None and roster.coordinator == own)
        return self.pods.welcome(Welcome(incarnation, own, is_appointed=is_appointed), now)

    def order(self) -> Order:
        """What every agent is to do, subject to `applies_to`."""
        return announcements.order(self)

    def applies_to(self, order: Order, pod: int) -> bool:
        """An agent that replaces one whose ranks had finished must not run them again."""
        is_spare = self.attempt is not None and pod not in self.attempt.nodes
        return order.action != Action.RUN or is_spare or self.node_of(pod) is not None

    def snapshot_order(self, pod: int) -> SnapshotOrder | None:
        """It may be for an attempt that has ended, whose last order the agent has yet to get."""
        node = self.pods.sizing.node_of(pod)
        return self.snapshots.spare_order(pod) if node is None else self.snapshots.order(node)

    def report(self) -> Report:
        return self.outcome or announcements.report(self)

    def node_of(self, pod: int) -> int | None:
        """The node that this pod's present agent runs in the attempt."""
        member = self.members.get(pod)
        return self.attempt.node_of(member.join) if self.attempt and member else None

    def has_ranks_on(self, pods: Collection[int]) -> bool:
        if not (attempt := self.attempt):
            return False
        return any(attempt.pods[node] in pods for node in attempt.fence.live)

    # Transitions

    def _advance(self, now: float) -> None:
        """Makes every transition that is due. They are listed in the order in which they chain."""
        if self.has_stepped_down:
            return
        self.pods.advance(now)
        is_waiting = self.phase == CoordinatorPhase.WAITING
        if is_waiting and self.history.is_open and self.pods.quorum.has_term:
            self._inherit_attempt(now)
        if attempt := self.running_attempt:
            self._check_running(attempt, now)
        if self.attempt and self.phase == CoordinatorPhase.STOPPING:
            self.attempt.fence.extend_grace(self.policy.stop_grace_seconds)  # it may be edited
            if not self.attempt.fence.live and (
                self._must_end_now or not self.ending.delays_failure(self.attempt, self.policy)
            ):
                self._end_attempt(self.attempt, now)
        if self.phase == CoordinatorPhase.WAITING and not self.history.is_open:
            self._revise_last_verdict(now)
            self._fail_if_hold_is_over(now)
        if self.pods.has_left and not self.outcome:
            self._resign_once_idle(now)
        elif self.phase == CoordinatorPhase.WAITING and not self.history.is_open:
            # Choosing pods looks at all of them, so most of a large job's messages must not do it.
            situation = (
                len(self.members.ready),
                len(self.members.unfit),
                self.pods.holds_quorum(now),
            )
            if situation != self._waiting_in:
                self._waiting_in = situation
                self._start_attempt_if_due(now)

    def _enter(self, phase: CoordinatorPhase) -> None:
        assert phase in TRANSITIONS[self.phase], f"{self.phase} cannot lead to {phase}"
        self.phase, self._waiting_in = phase, None

    def _start_attempt_if_due(self, now: float) -> None:
        pods, roster = self.pods, self.pods.roster
        if (failure := pods.setup_failure()) and (pods.quorum.has_term or not roster.is_elastic):
            self.accounts.history = self.history.record(failure)
            self._finish(Phase.FAILED, f"the job cannot start: {failure.with_hint}", now)
            return
        if self.history.current_hold and not self.revisions.is_new(self.history):
            return
        former = pods.takeover.former.pod if pods.takeover.former else None
        assignment = pods.sizing.next_assignment(roster, self.history, former, now)
        if not (
            assignment
            and not self.is_suspending
            and pods.holds_quorum(now)
            and pods.takeover.is_finished(roster.all_indices, self._fence_grace, now)
            and (revision := self.revisions.for_attempt(assignment.pods, self.history))
            and (revision.number > self.history.revision or self._may_restart(now))
        ):
            return
        if assignment.node_of(pods.own) is not None:
            self._start_attempt(assignment, revision, now)
        elif not self.members.is_leaving(self.members[pods.own]):
            self._resign(assignment.pods, now)  # or the loss of a spare would stop the attempt

    def _may_restart(self, now: float) -> bool:
        return not self.history.current_hold and self.accounts.recovery.may_restart(
            self.history, now
        )

    def _start_attempt(self, assignment: Assignment, revision: Revision, now: float) -> None:
        # A pod that was cut off with an earlier coordinator may have used a number already.
        used = max(self.members[pod].state.attempt for pod in assignment.pods)
        self.accounts.begin_attempt(max(self.history.attempt, used) + 1, revision.number, now)
        self.ending.begin_attempt()
        attempt = self.attempt = self._new_attempt(assignment, now)
        self.snapshots.begin_attempt(
            self.history.attempt, attempt.plan.machines, self.history.work.checkpoint
        )
        self._enter(CoordinatorPhase.RUNNING)

    def _inherit_attempt(self, now: float) -> None:
        """Takes over the attempt that an earlier coordinator started, only to stop it."""
        assignment = self.pods.sizing.assignment or Assignment(self.pods.roster.nodes, self.procs)
        attempt = self.attempt = self._new_attempt(assignment, now)
        attempt.is_inherited = True
        self.pods.inherit(attempt, now)
        self._begin_stopping(attempt)

    def _check_running(self, attempt: Attempt, now: float) -> None:
        if attempt.participants.are_all_done:
            if self._must_end_now or self.ending.may_finish(self.policy, now):
                self._succeed(attempt, now)
        elif attempt.triage.has_failures:
            if self.phase == CoordinatorPhase.RUNNING:
                self._enter(CoordinatorPhase.TRIAGE)
            if attempt.triage.advance(now, attempt.fence.live, self.accounts.tracker.has_stepped):
                self._begin_stopping(attempt)
        elif self.revisions.is_new(self.history) and self.revisions.have_wanted(attempt.pods):
            self._stop_on_purpose(attempt, now)

    @property
    def _must_end_now(self) -> bool:
        """Whether this coordinator is about to be stopped, and an outcome could be lost with it."""
        return self.is_suspending or self.pods.has_left

    def _resize_if_due(self, attempt: Attempt, now: float) -> None:
        roster = self.pods.roster
        size = self.pods.sizing.new_size(roster, attempt, self.history, self.policy, now)
        if size and self._stop_on_purpose(attempt, now):
            attempt.next_size = size

    def _swap_if_slow(self, attempt: Attempt, now: float) -> None:
        seconds = self.policy.slow_machine_seconds
        if seconds is None or not self._replaces_pods or self.phase != CoordinatorPhase.RUNNING:
            return
        node = self.pods.node_to_swap(attempt, self.history, seconds, now)
        if node is not None and self._stop_on_purpose(attempt, now):
            attempt.slow_node = node

    def _stop_on_purpose(self, attempt: Attempt, now: float) -> bool:
        """Stops a healthy attempt for the next to start, with no verdict and no restart spent.

        Returns False, and does nothing, if it has begun to fail or to finish.
        """
        if attempt.triage.has_failures or attempt.participants.done or self.is_suspending:
            return False
        if has_quorum := self.pods.holds_quorum(now):
            attempt.fence.extend_grace(self._job.pod_grace_seconds)  # as for any planned stop
            self._begin_stopping(attempt)
        return has_quorum

    def _begin_stopping(self, attempt: Attempt) -> None:
        attempt.fence.extend_grace(self.policy.stop_grace_seconds)
        self._enter(CoordinatorPhase.STOPPING)

    def _end_attempt(self, attempt: Attempt, now: float) -> None:
        """Once no rank is left: picks the verdict and counts it, if anything has failed."""
        if not self.history.is_open or self.history.attempt != attempt.plan.number:
            self.attempt = None  # the coordinator that started it has turned out to have counted it
            self._enter(CoordinatorPhase.WAITING)
            return
        verdict, accounts = attempt.triage.verdict(attempt.hangs), self.accounts
        if attempt.participants.are_all_done and not verdict:  # just as a restart was requested
            self._succeed(attempt, now)
            return
        accounts.record_recovery(attempt, now)
        self.advance_snapshots(now)
        self.snapshots.end_attempt(verdict, self.history.work.revised_attempt)
        accounts.end_attempt(attempt, self.snapshots.step, now)
        if verdict and verdict.is_disruption and self.is_suspending:
            verdict = None
        if verdict:
            verdict = finalize(attempt.locate(verdict), attempt.plan.assignment.world_size)
            accounts.recovery.note_failure(attempt, now)
            if excused := self._excuse(verdict):
                accounts.history = self.history.record(excused)
            else:
                self._count_failure(verdict, attempt.participants.exit_codes, now)
        else:
            accounts.history = self.history.stop_without_failure()
        if self.phase == CoordinatorPhase.STOPPING:
            self.attempt = None
            self._enter(CoordinatorPhase.WAITING)
            if verdict and self._replaces_pods and not self.history.current_hold:
                self.pods.move_if_suspect(verdict, attempt, self.history, self.policy, now)
            elif not verdict and not self.is_suspending and self.pods.swap(attempt, now):
                accounts.history = self.history.note_swap(attempt.slow_node or 0)

    def _excuse(self, verdict: Verdict) -> Verdict | None:
        """The verdict with a hint, if it is for something that the next attempt will do without."""
        if self.snapshots.unusable and not verdict.is_node_failure:
            hint = "the next attempt goes back to an earlier state; this spends no restart"
            return replace(verdict, hint=hint)
        return self.accounts.ledger.excuse(self.history, verdict, self.accounts.tracker.combined)

    def _count_failure(self, verdict: Verdict, exit_codes: Iterable[int], now: float) -> None:
        reason = self.accounts.count_failure(verdict, self.policy, exit_codes)
        if reason and self.ending.holds(verdict, self.policy):
            self.accounts.hold(reason, now)
        elif reason:
            self._finish(Phase.FAILED, f"{reason}: {verdict.with_hint}", now)

    def _fail_if_hold_is_over(self, now: float) -> None:
        if self.outcome or not self.history.current_hold or not self.pods.holds_quorum(now):
            return
        if self.ending.is_hold_over(self.policy, now):
            self._finish(Phase.FAILED, self.history.held_failure, now)

    def _revise_last_verdict(self, now: float) -> None:
        """Counts an eviction as the job's own failure, if the job turns out to have caused it.

        An agent cannot tell why its pod is told to stop. The operator can, and says so later.
        """
        last = self.history.failure_to_recover_from
        if not last or last.cause != Cause.DISRUPTED or not self.pods.quorum.has_term:
            return
        known = self.members.predecessor(last.pod or 0)
        is_own = known and not known.verdict.is_disruption and last.attempt == known.attempt
        if known and is_own and not self.history.current_hold:
            self.accounts.history = self.history.retract()
            verdict = replace(
                known.verdict, time=last.time, node_index=last.node_index, pod_index=last.pod_index
            )
            self._count_failure(verdict, (), now)

    def _resign_once_idle(self, now: float) -> None:
        """For a coordinator whose pod is ending. It first stops the ranks that it can reach."""
        connected = {pod for pod, member in self.members.items() if member.is_connected}
        if self.pods.contact and self.pods.quorum.has_term and not self.has_ranks_on(connected):
            self._resign(self.pods.sizing.nodes(self.pods.roster), now)

    def _resign(self, preferred: list[int], now: float) -> None:
        if not (successor := self.pods.successor(preferred)):
            return
        failed_at, pods = self.accounts.recovery.failed_at, self.pods
        is_fenced = pods.takeover.is_finished(pods.roster.all_indices, self._fence_grace, now)
        self.successor = successor
        self.succession = Succession(
            self.history,
            is_fenced and not self.attempt and pods.has_backing(now),
            pods.vacancies(),
            None if failed_at is None or self.attempt else now - failed_at,
            self.is_suspending,
        )

    def _take_over_from(self, succession: Succession) -> None:
        self.accounts.history = succession.history.merge(self.history)
        self.is_suspending = succession.is_suspending
        self.pods.add_vacancies(succession.vacancies, None)
        if succession.seconds_since_failure is not None:
            self.accounts.recovery.failed_at = -succession.seconds_since_failure

    def _give_up_on_missing_nodes(self, now: float) -> None:
        """Fails a job that has waited `node_timeout` for a node, and has no ranks elsewhere."""
        timeout, attempt = self._node_timeout, self.attempt
        if self.running_attempt:
            self._running_at = now
        if timeout is None or self.outcome or now - self._running_at < timeout:
            return
        members = self.members.items()
        present = {pod for pod, member in members if now - member.last_contact < timeout}
        missing = set(range(self.pods.roster.nodes)) - present
        if missing and not self.has_ranks_on(present):
            message = f"no word from {name_nodes(missing)} for {timeout:g} s"
            if attempt and (verdict := attempt.triage.verdict(attempt.hangs)):
                world_size = attempt.plan.assignment.world_size
                self.accounts.history = self.history.record(finalize(verdict, world_size))
            hint = "check that rankwise-worker runs there and can reach node 0"
            self._finish(Phase.FAILED, f"{message}; {hint}", now)

    def _succeed(self, attempt: Attempt, now: float) -> None:
        accounts = self.accounts
        accounts.record_recovery(attempt, now)
        self.advance_snapshots(now)
        sample = accounts.tracker.combined
        accounts.history = accounts.ledger.end_attempt(self.history, sample, is_whole=True)
        message = "every rank exited with code 0"
        if hidden := blame(verdict for _, verdict in sorted(attempt.triage.hidden.items())):
            hidden = finalize(attempt.locate(hidden), attempt.plan.assignment.world_size)
            message += f"; warning: a wrapper hid a failure ({hidden.cause}): {hidden}"
        self._finish(Phase.SUCCEEDED, message, now)

    def _finish(self, phase: Phase, message: str, now: float) -> None:
        self.attempt = None
        self.ending.warn_of_unkept_files()
        self.outcome = Report(
            phase,
            message,
            self.history,
            self._progress(now, is_stepping=True),
            assignment=self.pods.sizing.assignment,
            warnings=tuple(self.warnings.values()),
        )
        self._enter(CoordinatorPhase.FINISHED)

    # Helpers for the events and transitions above

    def _learn(self, history: History) -> None:
        """Takes what an earlier coordinator has counted, unless an attempt of our own has begun."""
        if self.phase == CoordinatorPhase.WAITING or (self.attempt and self.attempt.is_inherited):
            self.accounts.history = self.history.merge(history)

    def _progress(self, now: float, is_stepping: bool) -> Progress | None:
        progress = self.accounts.tracker.progress(self.history, now, is_stepping)
        if progress and (attempt := self.running_attempt):
            progress = replace(progress, slow_ranks=attempt.slow.ranks, speed=attempt.slow.speed)
        return progress and replace(progress, snapshot_step=self.snapshots.snapshot_step)

    def _new_attempt(self, assignment: Assignment, now: float) -> Attempt:
        members, pods = self.members, assignment.pods
        joins = {node: members[pod].join for node, pod in enumerate(pods) if pod in members}
        self.pods.sizing.note(self.history.attempt, assignment)
        plan = AttemptPlan(
            number=self.history.attempt,
            assignment=assignment,
            store=members.store(pods[0]),
            p2p_limitation=members.p2p_limitation(pods),
            resumes=self.accounts.ledger.resumes(self.history),
            machines={node: join.machine for node, join in joins.items()},
        )
        instances = {node: join.instance for node, join in joins.items()}
        return Attempt(plan, dict.fromkeys(range(len(pods))) | instances, now)

    def _stop_if_cut_off(self, attempt: Attempt, now: float) -> bool:
        verdict = self.pods.cut_off(attempt, self._replaces_pods, now)
        if verdict and self.running_attempt:
            if not attempt.triage.has_failures:
                attempt.triage.add_lost_node(attempt.nodes[verdict.node_index or 0], verdict)
                attempt.note_interruption(now)
            self._begin_stopping(attempt)
        return verdict is not None
