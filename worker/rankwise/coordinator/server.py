"""The coordinator's I/O: it serves agents and observers, and feeds the state machine."""

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from rankwise.console import log
from rankwise.coordinator.code_store import CodeStore
from rankwise.coordinator.queries import QueryHandler
from rankwise.coordinator.rank_log import RankLog
from rankwise.coordinator.state import Coordinator
from rankwise.coordinator.trouble_log import TroubleLog
from rankwise.protocol import channel as wire
from rankwise.protocol.channel import Channel
from rankwise.protocol.history import History, Policy
from rankwise.protocol.messages import (
    Action,
    Dismissal,
    Heartbeat,
    Join,
    NodeState,
    Observe,
    Order,
    Phase,
    Report,
    Suspension,
    Welcome,
)
from rankwise.protocol.progress import ProgressSample
from rankwise.protocol.queries import Query, Stacks
from rankwise.protocol.rank_state import RankState
from rankwise.protocol.revisions import CodeArchive, CodeRequest, RevisionRequest
from rankwise.protocol.roster import by_pod
from rankwise.protocol.snapshots import SnapshotOrder, SnapshotReport
from rankwise.protocol.standby import SharedImports
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.verdict import Verdict
from rankwise.text import count

TICK_SECONDS = 0.25
# How long a finished coordinator stays for those who have not heard the outcome.
LINGER_SECONDS = 5.0
# A report in which only the progress has changed is sent this often, since each one costs the
# operator a write of the job's status.
PROGRESS_SECONDS = 10.0
# The limit on connections that have yet to prove that they hold the token, on top of one for each
# node. Without it, idle ones could use up the descriptors that the agents and ranks need.
MAX_UNAUTHENTICATED = 256
# Acting on snapshot reports looks at every node, so a large job's are gathered for a moment first.
GATHER_SECONDS_PER_NODE = 2e-5


class Server:
    """Holds the connections to agents and observers, and the coordinator's clock.

    An observer is the operator, or local mode in its place. After each event the server sends the
    order to the agents and the report to the observers, but only if they have changed.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        token: str,
        incarnation: int,
        read_policy: Callable[[], Policy],
        is_observed: bool = True,
    ) -> None:
        """`is_observed` is false on plain machines, where nobody will ask for the outcome."""
        self._coordinator = coordinator
        self._token, self._incarnation = token, incarnation
        self._is_running = True
        self._read_policy, self._own_policy = read_policy, read_policy()
        # Most nodes answer an order with the same line, so it is decoded once for all of them.
        self._decode = functools.lru_cache(maxsize=16)(wire.decode)
        self._agents: dict[int, Channel] = {}
        self._last_contact: dict[Channel, float] = {}
        self._queries = QueryHandler(coordinator, self._agents)
        self._code = CodeStore(coordinator, self._agents)
        self._observers: set[Channel] = set()
        self._unauthenticated: dict[Channel, None] = {}  # the oldest first
        self._outcome_observed = not is_observed
        self._rank_log, self._trouble_log = RankLog(coordinator.procs), TroubleLog()
        self._order, self._is_order_due = coordinator.order(), False
        self._snapshot_orders: dict[int, SnapshotOrder] = {}  # the latest sent to each pod
        self._are_snapshots_due = False
        self._imports: SharedImports | None = None  # one node's, for the spares
        self._have_imports: set[int] = set()  # the pods that have been sent those
        self._report = coordinator.report()
        self._clock, self._ticked_at, self._reported_at = 0.0, time.monotonic(), 0.0

    @property
    def _now(self) -> float:
        """A clock that stops while this process is frozen, or every agent would seem silent.

        It does not if the freeze has outlasted the lease and another pod can have taken over.
        """
        elapsed, voters = time.monotonic() - self._ticked_at, self._coordinator.pods.quorum.voters
        may_be_deposed = elapsed >= LEASE_SECONDS and voters and len(voters.everyone) > 1
        return self._clock + (elapsed if may_be_deposed else min(elapsed, 4 * TICK_SECONDS))

    @property
    def is_active(self) -> bool:
        return self._is_running and not self._coordinator.has_stepped_down

    @property
    def welcome(self) -> Welcome:
        """What callers are told first. It has this coordinator's claim to the job."""
        return self._coordinator.welcome(self._incarnation, self._own_policy, self._now)

    async def serve(self, listener: socket.socket) -> None:
        """Runs it on a listener of its own. An agent's pod calls `run` and `accept` instead."""
        with contextlib.closing(await wire.listen(listener, self.accept)):
            await self.run()

    async def run(self) -> None:
        """Keeps the clock until the coordinator has stepped down, and then hangs up on everyone."""
        try:
            while self.is_active:
                await asyncio.sleep(TICK_SECONDS)
                self._clock, self._ticked_at = self._now, time.monotonic()
                self._tick()
        finally:
            self._is_running = False
            for channel in [*self._last_contact, *self._observers]:
                channel.close()

    def step_down(self) -> None:
        """For a coordinator whose pod has found one with a better claim."""
        self._coordinator.step_down()
        self._publish_order()

    async def wind_down(self) -> None:
        """Returns once nobody needs this coordinator, after its own pod's agent has ended."""
        while self.is_active and self._coordinator.has_ranks_on(self._agents):
            await asyncio.sleep(0.02)
        self._tick()  # it resigns, if it has not yet
        deadline = time.monotonic() + LINGER_SECONDS
        while self._is_awaited() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def _is_awaited(self) -> bool:
        """Whether an agent or an observer has yet to hear the outcome, or who the successor is."""
        outcome = self._coordinator.outcome
        if not outcome:
            return self._is_running and self._coordinator.has_stepped_down and bool(self._agents)
        # A termination message holds only the last verdict, without its traceback, and no warning.
        has_more = outcome.history != outcome.history.brief() or bool(outcome.warnings)
        return bool(self._agents) or (has_more and not self._outcome_observed)

    def _tick(self) -> None:
        for channel, last_contact in self._last_contact.items():
            if self._now - last_contact >= LEASE_SECONDS:
                channel.close()
        self._own_policy = self._read_policy()
        self._follow(self._own_policy)
        self._coordinator.tick(self._now)
        if not self._coordinator.history.current_hold:  # a long hold would fill the charts
            self._queries.trends.record(self._coordinator.overview.progress, self._now)
        self._publish_order()
        self._publish_imports()
        self._publish_snapshot_orders()
        self._publish_report()

    def _follow(self, policy: Policy) -> None:
        """Also hangs up on the pods that the policy declares lost, so that their leases run out."""
        self._coordinator.follow(policy)
        for pod in by_pod(policy.roster.vacancies) if policy.roster else ():
            if pod in self._agents and not self._coordinator.members[pod].is_connected:
                self._agents.pop(pod).close()

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        wire.limit_read_size(writer)
        channel = Channel(reader, writer, self._decode)
        # Python 3.11 logs a traceback for a connection's task that ends by being cancelled.
        ends = (*wire.BROKEN, asyncio.CancelledError)
        with contextlib.closing(channel), contextlib.suppress(*ends):
            await self._challenge(channel)
            match await asyncio.wait_for(channel.receive(), wire.HANDSHAKE_SECONDS):
                case _ if not self.is_active:
                    pass
                case Join() as join:
                    await self._serve_agent(channel, join)
                case Observe():
                    await self._serve_observer(channel)
                case Query() as query:
                    await self._queries.answer(channel, query)
                case CodeArchive() as announced:
                    await self._code.receive(channel, announced)
                case CodeRequest() as request:
                    await self._code.send(channel, request)
                case RevisionRequest() as request:
                    self._coordinator.revisions.note(request.revision)
                    self._publish_order()
                    await self._code.answer(channel, request)

    async def _challenge(self, channel: Channel) -> None:
        """Raises unless the caller proves that it holds the job's token."""
        if len(self._unauthenticated) >= self._coordinator.pods.roster.pods + MAX_UNAUTHENTICATED:
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.close()
        self._unauthenticated[channel] = None
        try:
            challenge = channel.challenge(self._token, self.welcome)
            await asyncio.wait_for(challenge, wire.HANDSHAKE_SECONDS)
        finally:
            self._unauthenticated.pop(channel, None)

    async def _serve_agent(self, channel: Channel, join: Join) -> None:
        coordinator, pod = self._coordinator, join.node
        if reason := coordinator.join(join, self._now):
            channel.send(Dismissal(reason))
            return
        if previous := self._agents.pop(pod, None):
            previous.close()
        self._snapshot_orders.pop(pod, None)
        self._have_imports.discard(pod)
        self._publish_order()
        self._agents[pod], self._last_contact[channel] = channel, self._now
        if coordinator.applies_to(self._order, pod):
            channel.send(self._order)
        try:
            while (message := await channel.receive()) and self._agents.get(pod) is channel:
                self._last_contact[channel] = self._now
                if isinstance(message, Heartbeat):
                    coordinator.heartbeat(pod, self._now, message.stamp)
                    channel.send(Heartbeat(message.sent, self._now))
                elif isinstance(message, ProgressSample | RankState):
                    had_stepped = coordinator.history.has_stepped
                    coordinator.observe(pod, message, self._now)
                    if coordinator.history.has_stepped != had_stepped:
                        self._publish_order()  # so that every termination message records it
                elif isinstance(message, NodeState):
                    if message.failure:  # judge it by the latest edit of the policy
                        coordinator.follow(self._read_policy())
                    coordinator.update(pod, message, self._now)
                    self._publish_order_soon()
                    self._advance_snapshots_soon()
                elif isinstance(message, SnapshotReport):
                    coordinator.observe_snapshots(pod, message)
                    self._advance_snapshots_soon()
                elif isinstance(message, Stacks):
                    self._queries.receive_stacks(pod, message)
                elif isinstance(message, Policy):
                    self._follow(message)
                elif isinstance(message, SharedImports) and message != self._imports:
                    self._imports, self._have_imports = message, set()
        finally:
            del self._last_contact[channel]
            if self._agents.get(pod) is channel:
                del self._agents[pod]
                coordinator.disconnect(pod)

    async def _serve_observer(self, channel: Channel) -> None:
        self._publish_report()
        self._observers.add(channel)
        self._send_report(channel)
        self._coordinator.observer_heartbeat(self._now)
        try:
            while True:
                if isinstance(message := await channel.receive(), Heartbeat):
                    stamp = self._now if message.stamp is None else message.stamp
                    self._coordinator.observer_heartbeat(stamp)
                    channel.send(Heartbeat(message.sent, self._now))
                elif isinstance(message, Suspension) and not self._coordinator.is_suspending:
                    log("the job is being suspended")
                    self._coordinator.is_suspending = True
        finally:
            self._observers.remove(channel)

    def _publish_order_soon(self) -> None:
        """Works the order out once for all the states that have arrived together."""
        if not self._is_order_due:
            self._is_order_due = True
            asyncio.get_running_loop().call_soon(self._publish_order)

    def _publish_order(self) -> None:
        self._is_order_due = False
        order = self._coordinator.order()
        if order == self._order:
            return
        _log_change(self._order, order, self._coordinator.history)
        coordinator, attempt = self._coordinator, self._coordinator.attempt
        if coordinator.outcome or order.successor:
            self._publish_report()  # before the agents exit; their messages hold less
        if order.successor and coordinator.succession and order.successor.pod in self._agents:
            self._agents[order.successor.pod].send(coordinator.succession)
        if attempt and _starts_attempt(self._order, order):
            nodes = {node: coordinator.members[pod] for node, pod in enumerate(attempt.pods)}
            if lines := self._rank_log.new_lines(nodes):
                log("\n".join(lines))
        self._order, line = order, wire.encode(order)
        for pod, channel in self._agents.items():
            if self._coordinator.applies_to(order, pod):
                channel.send_encoded(line)

    def _publish_imports(self) -> None:
        if self._imports and (attempt := self._coordinator.attempt):
            for pod in self._agents.keys() - attempt.nodes.keys() - self._have_imports:
                self._have_imports.add(pod)
                self._agents[pod].send(self._imports)

    def _advance_snapshots_soon(self) -> None:
        if self._coordinator.snapshots.is_active and not self._are_snapshots_due:
            self._are_snapshots_due = True
            seconds = GATHER_SECONDS_PER_NODE * self._coordinator.pods.roster.nodes
            asyncio.get_running_loop().call_later(seconds, self._advance_snapshots)

    def _advance_snapshots(self) -> None:
        self._are_snapshots_due, history = False, self._coordinator.history
        self._coordinator.advance_snapshots(self._now)
        if self._coordinator.history is not history:
            self._publish_order()  # so that every termination message names the new checkpoint
        self._publish_snapshot_orders()

    def _publish_snapshot_orders(self) -> None:
        coordinator = self._coordinator
        for pod, channel in self._agents.items() if coordinator.snapshots.is_active else ():
            order = coordinator.snapshot_order(pod)
            if order and order != self._snapshot_orders.get(pod):
                self._snapshot_orders[pod] = order
                channel.send(order)

    def _publish_report(self) -> None:
        old, report = self._report, self._coordinator.report()
        troubles = self._trouble_log.new_lines(report.history.attempt, report.progress, self._now)
        for line in troubles:
            log(f"warning: {line}")
        is_due = (
            bool(troubles)
            or not (old.progress or old.is_stalled)
            or self._now - self._reported_at >= PROGRESS_SECONDS
        )
        if old.is_stalled and report.is_stalled and not is_due:
            return  # a busy rank's line, and so the message, may change on every tick
        if report != (old if is_due else replace(old, progress=report.progress)):
            _log_stall(old, report, self._coordinator.stall)
            for warning in report.warnings:
                if warning not in old.warnings:
                    log(f"warning: {warning.message}")
            self._report, self._reported_at = report, self._now
            for channel in self._observers:
                self._send_report(channel)

    def _send_report(self, channel: Channel) -> None:
        line = wire.encode(replace(self._report, trend=self._queries.trends.brief()))
        channel.send_encoded(line if len(line) < wire.MESSAGE_LIMIT else wire.encode(self._report))
        self._outcome_observed |= self._coordinator.outcome is not None


def _starts_attempt(old: Order, new: Order) -> bool:
    return new.action == Action.RUN and new.history.attempt != old.history.attempt


def _log_stall(old: Report, new: Report, stall: Verdict | None) -> None:
    if stall and not old.is_stalled:
        log("\n".join(filter(None, [new.message, stall.traceback])))
    elif old.is_stalled and not new.is_stalled and new.phase == Phase.RUNNING:
        log(f"attempt {new.history.attempt} is making progress again")


def _log_change(old: Order, new: Order, history: History) -> None:
    verdict = history.last_failure
    known = old.history.last_failure
    if verdict and (not known or (known.attempt, known.cause) != (verdict.attempt, verdict.cause)):
        summary = f"attempt {verdict.attempt} failed ({verdict.cause}): {verdict.with_hint}"
        traceback = None if verdict.is_traceback_logged else verdict.traceback
        log("\n".join(filter(None, [summary, traceback])))
        if history.current_hold:
            log(f"{history.current_hold.reason}; keeping the job's pods for now")
        elif new.action == Action.STOP and history.backoff:
            log(f"failures are coming quickly, so backing off for {history.backoff} s")
    if new.successor and not old.successor:
        log(f"handing the coordinator over to pod {new.successor.pod}")
    if new.voters and not old.voters and new.voters.term > 1:
        log(f"the coordinator now runs here, in pod {new.voters.coordinator.pod}")
    if _starts_attempt(old, new):
        sizes = [order.assignment.nodes for order in (old, new) if order.assignment]
        change = f" on {count(sizes[1], 'node')}, after {sizes[0]}" if len(set(sizes)) > 1 else ""
        if new.history.revision != old.history.revision:
            change += f" with revision {new.history.revision}"
        log(f"starting attempt {new.history.attempt}{change}")
    elif new.action in (Action.SUCCEED, Action.FAIL) and new.action != old.action:
        log(f"the job {'succeeded' if new.action == Action.SUCCEED else 'failed'}: {new.message}")
