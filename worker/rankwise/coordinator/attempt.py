"""What the coordinator knows about the one attempt whose ranks may be alive."""

import math
import signal
from dataclasses import dataclass, field, replace

from rankwise.coordinator.hang_detector import HangDetector
from rankwise.diagnosis.blame import blame, distance_from_cause
from rankwise.protocol.messages import NodeState, Store, Triage
from rankwise.protocol.timing import fence_seconds
from rankwise.protocol.verdict import Cause, SecondaryFailure, Verdict
from rankwise.text import count, name_nodes

# Stopping the others at once would hide that they were about to fail in the same way. So they run
# until each has failed or is waiting, which mostly takes milliseconds.
SETTLE_SECONDS = 0.5
# Ranks that are still starting can be about as far apart as the attempt is old.
START_SECONDS, MIN_SKEW_SECONDS, MAX_SKEW_SECONDS = 120.0, 2.0, 10.0
# "Connection reset by peer" can arrive before the exit of the peer that caused it.
ECHO_PATIENCE_SECONDS = 1.0
SURVEY_AFTER_SECONDS, SURVEY_SECONDS = 0.25, 3.0
_KILLED = 128 + signal.SIGKILL


@dataclass
class Attempt:
    number: int
    started: float
    members: dict[int, str]  # each node's agent, by its instance
    hang_detector: HangDetector
    store: Store | None = None
    flaw: str | None = None
    resumes: bool = False
    is_inherited: bool = False  # from an earlier coordinator
    stall: Verdict | None = None
    triage: Triage | None = None
    stopping: bool = False
    grace: float = 0.0
    done: set[int] = field(default_factory=set)
    begun: set[int] = field(default_factory=set)  # nodes that have answered the order to run
    cold: set[int] = field(default_factory=set)
    exit_codes: set[int] = field(default_factory=set)
    blocked: set[int] = field(default_factory=set)  # nodes whose remaining ranks all wait in NCCL
    leaving: set[int] = field(default_factory=set)  # nodes whose pod was told to stop
    troubled_at: float = math.inf  # the first sign of a failure, or a lost node's last word
    live: set[int] = field(init=False)  # nodes that may still have ranks
    unreachable: dict[int, float] = field(default_factory=dict)  # when each was last in touch
    _evidence: dict[int | None, Verdict] = field(default_factory=dict)  # by node, or our own
    _lead: Verdict | None = None  # the closest to a cause so far
    _failed_at: float = math.inf
    _settled: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.live = set(self.members)

    @property
    def has_use_for_grace(self) -> bool:
        """False once every rank that is left is blocked, so that none can release the others.

        In a planned stop nobody has died, and such ranks are only waiting for a long step.
        """
        return not self.live <= self.blocked or not self.live.isdisjoint(self.leaving)

    def hear(self, node: int, state: NodeState, now: float) -> None:
        """Takes a member's own word about this attempt."""
        self.unreachable.pop(node, None)
        self.begun.add(node)
        if not state.is_warm:
            self.cold.add(node)
        self.exit_codes.update(state.exit_codes)
        if state.failure:
            known = self._evidence.get(node)
            if known is None or not known.took_the_node or not state.failure.secondary:
                self.accuse(node, state.failure, now)
        if state.done:
            self.done.add(node)
        elif state.leaving_in is not None:
            self.grace = max(self.grace, state.leaving_in)
            self.leaving.add(node)
        if state.is_blocked:
            self.blocked.add(node)
        else:
            self.blocked.discard(node)
        if not state.busy:
            self.live.discard(node)
        if not state.busy or (state.settled and state.settled == self.triage):
            self._settled.add(node)
        else:
            self._settled.discard(node)

    def accuse(self, node: int | None, verdict: Verdict, now: float) -> None:
        if (known := self._evidence.get(node)) and known.secondary and not verdict.secondary:
            del self._evidence[node]  # so that it counts as heard only now
        self._evidence[node] = verdict
        self._lead = min(self._lead or verdict, verdict, key=distance_from_cause)
        self._failed_at = min(self._failed_at, now)
        if now > -math.inf:
            self.troubled_at = min(self.troubled_at, now)

    def inquire(self, now: float, has_stepped: bool) -> bool:
        """Moves the triage on, and says whether the time has come to stop the ranks."""
        if not (lead := self._lead):
            return False
        age, is_explained = now - self._failed_at, not (lead.secondary or lead.is_standstill)
        if is_explained and (lead.cause == Cause.SETUP or lead.took_the_node):
            return True
        needs_survey = lead.is_standstill or (lead.secondary and age >= SURVEY_AFTER_SECONDS)
        triage = Triage.SURVEY if needs_survey else Triage.QUIESCE
        if triage != self.triage:
            self.triage, self._settled = triage, self._settled - self.live
        is_settled = len(self._settled) == len(self.members)
        if is_explained:
            limit, lasted = SETTLE_SECONDS, self._failed_at - self.started
            if not has_stepped and lasted < START_SECONDS:
                limit = min(max(lasted, MIN_SKEW_SECONDS), MAX_SKEW_SECONDS)
            return is_settled or lead.exit_code == _KILLED or age >= limit
        has_waited = lead.is_standstill or age >= ECHO_PATIENCE_SECONDS
        return (is_settled and has_waited) or age >= SURVEY_SECONDS

    def verdict(self) -> Verdict:
        """A rank's own failure if there is one, and else what the survey has found."""
        verdict = blame(self._evidence.values())
        assert verdict, "an attempt stops only on evidence"
        if verdict.took_the_node or not (verdict.secondary or verdict.is_standstill):
            return verdict
        found = self.hang_detector.post_mortem()
        if not found or found.cause != Cause.HANG:
            return found or verdict
        if verdict.is_standstill:
            # The survey adds lines, but also takes in ranks that have only just paused.
            is_same = (found.cause, found.rank) == (verdict.cause, verdict.rank)
            return found if is_same or self.hang_detector.has_stuck_gpu(found.rank) else verdict
        if self.hang_detector.has_gone(found.rank):
            return replace(found, cause=Cause.DEADLOCK)
        if verdict.secondary == SecondaryFailure.TIMED_OUT:
            message = f"{found.message} until PyTorch's timeout"
            return replace(
                found, message=message, hint=found.hint if found.traceback else verdict.hint
            )
        return verdict

    def describe(self) -> str:
        if self.stopping:
            message = f"stopping attempt {self.number} on {name_nodes(self.live)}"
            silent = self.live & self.unreachable.keys()
            return f"{message}; no word from {name_nodes(silent)}" if silent else message
        if self.stall:
            return f"attempt {self.number} has stalled: {self.stall.with_hint}"
        return f"attempt {self.number} is running on {count(len(self.members), 'node')}"

    def lose(self, node: int, verdict: Verdict, last_contact: float | None) -> None:
        """Gives up on a member. `last_contact` is None if its ranks are known to be gone."""
        if node not in self.live:
            return
        if node not in self.done:
            self.accuse(node, verdict, now=-math.inf)
        if last_contact is None:
            self.live.discard(node)
        else:
            self.unreachable[node] = min(last_contact, self.unreachable.get(node, math.inf))

    def miss(self, node: int, verdict: Verdict, last_contact: float) -> None:
        """Gives up on a silent member, but keeps the verdict open for it or its successor.

        Only they know why, and nothing can restart without one of them anyway.
        """
        self.lose(node, verdict, last_contact if node in self.done else math.inf)
        if node not in self.done:
            self.troubled_at = min(self.troubled_at, last_contact)

    def expire_leases(self, now: float) -> None:
        limit = now - fence_seconds(self.grace)
        self.live.difference_update(node for node, it in self.unreachable.items() if it <= limit)
