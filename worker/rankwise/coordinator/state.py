"""The coordinator's decisions. No I/O: events and the time go in, the order and report come out."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace

from rankwise.coordinator.attempt import Attempt
from rankwise.coordinator.hang_detector import HangDetector
from rankwise.coordinator.membership import Member, Membership
from rankwise.coordinator.progress import ProgressTracker
from rankwise.coordinator.recovery import Recovery
from rankwise.diagnosis.blame import finalize
from rankwise.protocol.history import PROGRESS_SECONDS, STEADY_SECONDS, History, Policy
from rankwise.protocol.messages import (
    Action,
    Hardware,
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
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.verdict import Cause, Verdict


class Coordinator:
    def __init__(
        self,
        nodes: int,
        policy: Policy,
        history: History,
        procs: int = 1,
        epoch: float = 0.0,
        replaces_pods: bool = False,
    ) -> None:
        """Its clock starts at 0, and `epoch` is the date then."""
        self.policy = policy
        self.history = history
        self.outcome: Report | None = None
        self.nodes, self.procs = nodes, procs
        self._members = Membership(nodes, procs)
        self._attempt: Attempt | None = None
        self._unfit: Verdict | None = None
        self._meter = ProgressTracker()
        self._recovery = Recovery(epoch)
        self._replaces_pods = replaces_pods
        # As of the latest tick.
        self.progress: Progress | None = None
        self._silences: tuple[Silence, ...] = ()

    def has_ranks_on(self, nodes: Collection[int]) -> bool:
        return self._attempt is not None and not self._attempt.live.isdisjoint(nodes)

    @property
    def stall(self) -> Verdict | None:
        return self._attempt.stall if self._attempt and not self._attempt.stopping else None

    def roster(self) -> dict[int, tuple[str | None, Hardware]]:
        """Each node's machine and hardware."""
        taken = sorted(self._members.items())
        return {node: (member.join.machine, member.state.hardware) for node, member in taken}

    def view(self, node: int, is_connected: bool) -> NodeView:
        if not (member := self._members.get(node)):
            return NodeView(node)
        attempt, state = self._attempt, member.state
        ranks = range(node * self.procs, (node + 1) * self.procs)
        activities = (
            tuple(map(attempt.hang_detector.activity_of, ranks)) if attempt and state.busy else ()
        )
        return NodeView(node, is_connected, state.hardware.gpus, state.preparing, activities)

    def join(self, join: Join, now: float) -> str | None:
        """Membership an agent, or gives the reason why not."""
        if refusal := self._members.refusal(join):
            return refusal
        were_taken = self._members.are_taken
        if former := self._members.take(join, now):
            self._replace(former, join)
        if self._members.are_taken and not were_taken:
            self._recovery.take_over(self._members[0].join.predecessor, self.policy, now)
        if not self._attempt and not self.outcome:
            self.history = self.history.merge(join.history)
        if self._attempt and not self._attempt.stopping:
            self._attempt.hang_detector.forget(join.node)
        if join.progress:
            self.observe(join.node, join.progress, now)
        self.update(join.node, join.state, now)
        return None

    def update(self, node: int, state: NodeState, now: float) -> None:
        self._members.hear(node, state, now)
        attempt = self._attempt
        if attempt and self._is_member(node) and state.attempt == attempt.number:
            attempt.hear(node, state, now)
        if state.unfit and not state.unfit.is_disruption:
            self._unfit = self._unfit or state.unfit
        self._advance(now)

    def observe(self, node: int, sign: ProgressSample | RankState, now: float) -> None:
        if sign.attempt != self.history.attempt or not self.history.is_open:
            return
        if isinstance(sign, ProgressSample):
            self._meter.hear(node, sign, now)
            if sign.step is not None and not self.history.has_stepped:
                self.history = replace(self.history, has_stepped=True)
        elif self._attempt and not self._attempt.stopping:
            self._attempt.hang_detector.see(node, sign, now)

    def heartbeat(self, node: int, now: float) -> None:
        self._members[node].heard = now

    def disconnect(self, node: int) -> None:
        """A running attempt goes on, since the agent will dial again. A new one waits for it.

        The caller hangs up on an agent that has been silent for a whole lease.
        """
        self._members.wait_for(node)

    def tick(self, now: float) -> None:
        if attempt := self._attempt:
            for node in attempt.live - attempt.unreachable.keys():
                member = self._members[node]
                if now - member.heard >= LEASE_SECONDS:
                    silent = member.lost(f"silent for {LEASE_SECONDS:.0f} s")
                    attempt.miss(node, member.state.unfit or silent, member.heard)
            attempt.expire_leases(now)
            if not attempt.stopping:
                self._credit(attempt, now)
            if not (attempt.stopping or attempt.triage):
                self._keep_hang_detector(attempt, now)
        self._advance(now)
        is_stepping = bool(self._attempt and not (self._attempt.stall or self._attempt.stopping))
        self.progress = self._meter.progress(self.history, now, is_stepping)
        self._silences = self._members.silences(now)

    def order(self) -> Order:
        attempt, policy = self._attempt, self.policy
        order = functools.partial(
            Order,
            history=self.history.brief(),
            grace=policy.stop_grace_seconds,
            max_restarts=policy.max_restarts,
            warm_restart=policy.warm_restart,
            ousted=self._members.ousted,
        )
        if outcome := self.outcome:
            action = Action.SUCCEED if outcome.phase == Phase.SUCCEEDED else Action.FAIL
            return order(action, message=outcome.message, progress=outcome.progress)
        if not attempt:
            return order(Action.STOP)
        if attempt.stopping:
            return order(
                Action.STOP, grace=attempt.grace, kills_blocked=not attempt.has_use_for_grace
            )
        return order(
            Action.RUN,
            store=attempt.store,
            flaw=attempt.flaw,
            triage=attempt.triage,
            resumes=attempt.resumes,
            is_urgent=attempt.hang_detector.is_urgent,
        )

    def applies_to(self, order: Order, node: int) -> bool:
        """An agent that replaces one whose ranks had finished must not run them again."""
        return order.action != Action.RUN or self._is_member(node)

    def report(self) -> Report:
        if self.outcome:
            return self.outcome
        attempt, history = self._attempt, self.history
        if attempt and not attempt.stopping:
            message, is_stalled = attempt.describe(), bool(attempt.stall)
            return Report(Phase.RUNNING, message, history, self.progress, is_stalled)
        if attempt:
            message = attempt.describe()
        elif self._members.are_ready:
            message = self._recovery.reason_to_wait(history)
        else:
            message = self._members.reason_to_wait()
        phase = Phase.PENDING if history.attempt < 0 else Phase.RESTARTING
        return Report(phase, message, history, self.progress, silences=self._silences)

    def _credit(self, attempt: Attempt, now: float) -> None:
        if now - attempt.started >= PROGRESS_SECONDS:
            # Its steps may be of a kind that no probe sees.
            self.history = replace(self.history, disruptions=0, streak=0, has_stepped=True)
        elif self.history.streak and self._meter.sample.stepping >= STEADY_SECONDS:
            self.history = replace(self.history, streak=0)
        self._note_recovery(attempt)

    def _note_recovery(self, attempt: Attempt) -> None:
        if not attempt.is_inherited:
            self.history = self._recovery.note(self.history, attempt, self._meter.first_step)

    def _keep_hang_detector(self, attempt: Attempt, now: float) -> None:
        hang_detector, timeout = attempt.hang_detector, self.policy.hang_timeout_seconds
        hang_detector.feel(self._meter.sample, now)
        # A node that is out of touch may have moved on, so that time does not count.
        known = min(
            (self._members[node].heard for node in attempt.live - attempt.done), default=now
        )
        stall = hang_detector.stall(known)
        attempt.stall = stall and self._locate(stall, attempt)
        if verdict := hang_detector.deadlock(known) or (
            timeout and hang_detector.stall(known, timeout)
        ):
            attempt.accuse(None, verdict, now)

    def _locate(self, verdict: Verdict, attempt: Attempt) -> Verdict:
        if verdict.rank is None or not verdict.is_standstill:
            return verdict
        node = attempt.hang_detector.node_of(verdict.rank)
        node = verdict.rank // self.procs if node is None else node
        return replace(verdict, node_index=node, node_name=self._members[node].join.machine)

    def _is_member(self, node: int) -> bool:
        attempt = self._attempt
        return attempt is not None and attempt.members[node] == self._members[node].join.instance

    def _replace(self, member: Member, successor: Join) -> None:
        if not self._attempt or self._attempt.members[successor.node] != member.join.instance:
            return
        known = successor.predecessor
        verdict = known.verdict if known else member.lost("another agent took its place")
        last_contact = None if known and known.gone else member.heard
        self._attempt.lose(successor.node, member.state.unfit or verdict, last_contact)
        if successor.node not in self._attempt.done:
            self._attempt.troubled_at = min(self._attempt.troubled_at, member.heard)

    def _advance(self, now: float) -> None:
        if self.outcome:
            return
        if not self._attempt and self.history.is_open and self._members.are_taken:
            self._attempt = self._inherit(now)
        if attempt := self._attempt:
            if not attempt.stopping and len(attempt.done) == self.nodes:
                self._note_recovery(attempt)
                self._finish(Phase.SUCCEEDED, "every rank exited with code 0", now)
            elif attempt.stopping or attempt.inquire(now, self._meter.has_stepped):
                attempt.stopping = True
                attempt.grace = max(attempt.grace, self.policy.stop_grace_seconds)
                if not attempt.live:
                    self._settle(attempt, now)
        if self._attempt or self.outcome or self.history.is_open:
            return
        self._reconsider(now)
        if self.outcome:
            return
        if self._unfit:
            self.history = self.history.record(self._unfit)
            self._finish(Phase.FAILED, f"the job cannot start: {self._unfit.with_hint}", now)
        elif self._members.are_ready and now >= self._recovery.restart_at(self.history):
            self.history = replace(self.history, attempt=self.history.attempt + 1)
            self._attempt = self._new_attempt(now)
            self._meter.begin(now)

    def _new_attempt(self, now: float) -> Attempt:
        return Attempt(
            self.history.attempt,
            now,
            {node: member.join.instance for node, member in self._members.items()},
            HangDetector(self.nodes * self.procs, now),
            self._members.store(),
            self._members.flaw(),
            resumes=self.history.has_stepped,
        )

    def _inherit(self, now: float) -> Attempt:
        """The attempt that an earlier coordinator started and did not live to settle."""
        attempt = self._new_attempt(now)
        attempt.is_inherited = True
        attempt.accuse(0, self._members[0].lost("the coordinator was replaced"), now)
        for node, member in self._members.items():
            if known := member.join.predecessor:
                attempt.members[node] = ""
                attempt.lose(node, known.verdict, None if known.gone else now)
            elif member.state.attempt == attempt.number:
                attempt.hear(node, member.state, now)
            elif not member.state.busy:
                attempt.live.discard(node)
        return attempt

    def _settle(self, attempt: Attempt, now: float) -> None:
        verdict = finalize(self._locate(attempt.verdict(), attempt), self.nodes * self.procs)
        self._note_recovery(attempt)
        self._attempt = None
        self._recovery.failed_at = None if attempt.is_inherited else min(attempt.troubled_at, now)
        self.history = self._meter.book(self.history, now)
        self._charge(verdict, attempt.exit_codes, now)
        if self._replaces_pods and (node := verdict.node_index) is not None and not self.outcome:
            has_choice = len({member.join.machine for member in self._members.values()}) > 1
            is_suspect = verdict.cause == Cause.GPU_FAULT or (has_choice and self.history.suspect)
            if is_suspect and attempt.members.get(node) == self._members[node].join.instance:
                self._members.oust(node)

    def _charge(self, verdict: Verdict, exit_codes: Iterable[int], now: float) -> None:
        self.history = self.history.record(verdict)
        if objection := self.history.objection_to_retry(verdict, self.policy, exit_codes):
            self._finish(Phase.FAILED, f"{objection}: {verdict.with_hint}", now)
        else:
            self.history = self.history.spend(verdict)

    def _reconsider(self, now: float) -> None:
        """An agent cannot tell why it is told to stop. Its successor knows if the job caused it."""
        last = self.history.setback
        if not last or last.cause != Cause.DISRUPTED or not self._members.are_taken:
            return
        known = self._members[last.node_index or 0].join.predecessor
        if known and not known.verdict.is_disruption and last.attempt == known.attempt:
            self.history = self.history.retract()
            self._charge(replace(known.verdict, time=last.time), (), now)

    def _finish(self, phase: Phase, message: str, now: float) -> None:
        self._attempt = None
        progress = self._meter.progress(self.history, now, is_stepping=True)
        self.outcome = Report(phase, message, self.history, progress)
