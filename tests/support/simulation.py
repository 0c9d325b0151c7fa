"""A whole job in virtual time: the real agents' and coordinators' state machines, together.

Around them are models of what does I/O: the ranks, the connections, the kubelet and the operator.
"""

import itertools
import math
import random
from collections import deque
from pathlib import Path

from rankwise.agent import events
from rankwise.agent.lease import RECONNECT_AFTER_SECONDS, Lease
from rankwise.agent.settings import Settings
from rankwise.agent.state import AgentState
from rankwise.coordinator.state import Coordinator
from rankwise.protocol.config import Handover, JobConfig
from rankwise.protocol.history import History, Policy
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.messages import (
    Dismissal,
    Heartbeat,
    Join,
    Predecessor,
    Store,
    TerminationMessage,
)
from rankwise.protocol.verdict import Cause, Verdict

TICK = 0.5


class Ranks:
    """One node's processes in one attempt. Half of the time they ignore SIGTERM."""

    def __init__(self, world, attempt, coordinator):
        self.world, self.attempt, self.coordinator = world, attempt, coordinator
        self.finish_at = world.now + world.random.uniform(20, 40)
        self.ignore_sigterm = world.random.random() < 0.5
        self.failure = self.triage = self.stopped_at = self.kill_at = None
        self.is_done = self.is_gone = False

    @property
    def is_training(self):
        return not (self.is_done or self.failure) and self.stopped_at is None

    @property
    def status(self):
        return events.RanksStatus(
            is_busy=not self.is_gone,
            is_done=self.is_done,
            is_stopping=self.stopped_at is not None,
            failure=self.failure,
            finished_triage=self.triage,
        )

    def carry_out(self, effect):
        now = self.world.now
        match effect:
            case events.SetTriage(triage):
                self.triage = triage
            case events.StopRanks(grace):
                if self.stopped_at is None:
                    self.stopped_at = self.kill_at = now
                self.kill_at = max(self.kill_at, self.stopped_at + grace)
            case events.LimitGrace(seconds) if self.stopped_at is not None:
                self.kill_at = min(self.kill_at, now + seconds)

    def run(self):
        now = self.world.now
        self.is_done |= self.is_training and now >= self.finish_at
        if self.stopped_at is not None:
            self.is_gone |= now >= self.kill_at or not self.ignore_sigterm


class Connection:
    """From an agent to a coordinator. Messages arrive in order, as on TCP, but may be late."""

    def __init__(self, server, now):
        self.server, self.to_server, self.to_agent = server, deque(), deque()
        self.last_received = self.acknowledged = now
        self.last_order = None


class Server:
    """The real coordinator in one of node 0's pods, with a model of its sockets."""

    def __init__(self, pod):
        self.world, self.pod, self.epoch = pod.world, pod, pod.world.now
        self.coordinator = Coordinator(self.world.nodes, self.world.policy, self.world.status)
        self.agents = {}  # a pod and its connection, by node

    @property
    def now(self):
        return self.world.now - self.epoch

    def receive(self, pod, connection, message):
        if isinstance(message, Join):
            if reason := self.coordinator.join(message, self.now):
                connection.to_agent.append(Dismissal(reason))
            else:
                self.agents[pod.node] = pod, connection
        elif self.agents.get(pod.node) != (pod, connection):
            return
        elif isinstance(message, Heartbeat):
            self.coordinator.heartbeat(pod.node, self.now)
            connection.to_agent.append(message)
        else:
            self.coordinator.update(pod.node, message, self.now)
        self._send_order()

    def tick(self):
        for node, (pod, connection) in list(self.agents.items()):
            if pod.connection is not connection or pod not in self.world.pods:
                del self.agents[node]
                self.coordinator.disconnect(node)
        self.coordinator.tick(self.now)
        self._send_order()

    def _send_order(self):
        """Whenever it has changed, and now and then a second time."""
        order = self.coordinator.order()
        for node, (_, connection) in self.agents.items():
            is_due = order != connection.last_order or self.world.random.random() < 0.01
            if is_due and self.coordinator.applies_to(order, node):
                connection.last_order = order
                connection.to_agent.append(order)


class Pod:
    """The real agent's state machine and lease, in a model of the loop that drives them."""

    def __init__(self, world, node, incarnation, predecessor=None):
        self.world, self.node, self.incarnation = world, node, incarnation
        self.predecessor = predecessor
        settings = Settings(
            JobConfig(("train",)),
            NodePosition(node, world.nodes, 1),
            token="",
            coordinator="",
            port=0,
            home=Path(),
            handover=Handover(world.status, predecessor),
            incarnation=incarnation,
        )
        self.agent = AgentState(settings, world.policy, f"{node}-{incarnation}", world.now)
        self.lease, self.connection, self.ranks = Lease(), None, None
        self.message = TerminationMessage(history=world.status.brief())
        self.server = None if node else Server(self)
        self.cut_off_until, self._last_status = 0, self.status

    @property
    def status(self):
        return events.LocalStatus(self.ranks and self.ranks.status, store=Store(1))

    @property
    def has_live_ranks(self):
        return self.ranks and not (self.ranks.is_gone or self.ranks.is_done)

    def reaches(self, other):
        is_clear = max(self.cut_off_until, other.cut_off_until) <= self.world.now
        return other in self.world.pods and (other is self or is_clear)

    def handle(self, event):
        for effect in self.agent.handle(event, self.status, self.world.now):
            match effect:
                case events.SendState() if self.connection:
                    self.connection.to_server.append(self.agent.node_state(self.status))
                case events.WriteTerminationMessage(message):
                    self.message = message
                case events.ForgetRanks():
                    assert not self.has_live_ranks
                    self.ranks = None
                case events.StartRanks(order):
                    assert self.message.ran
                    self.ranks = Ranks(self.world, order.history.attempt, self.connection.server)
                    self.world.note_start(self)
                case _ if self.ranks:
                    self.ranks.carry_out(effect)

    def tick(self):
        self.handle(events.LeaseChecked(self.lease.is_held(self.world.now)))
        if self.ranks:
            self.ranks.run()
            if self.ranks.is_done:
                self.world.finished.add((self.ranks.attempt, self.node))
        if self.status != self._last_status or self.world.random.random() < 0.05:
            self._last_status = self.status
            self.handle(events.StatusChanged())
        self._connect()
        if self.connection:
            self.connection.to_server.append(Heartbeat(self.world.now))
            if self.reaches(self.connection.server.pod):
                self._exchange(self.connection)
        if self.server:
            self.server.tick()

    def _connect(self):
        """Node 0 dials its own coordinator, and the others the one that the Service selects."""
        now, connection = self.world.now, self.connection
        if connection and (
            connection.server.pod not in self.world.pods
            or now - connection.last_received > RECONNECT_AFTER_SECONDS
        ):
            connection = self.connection = None
        first = self.world.current[0] if self.node else self
        if self.reaches(first) and (not connection or connection.server is not first.server):
            self.connection = Connection(first.server, now)
            self.connection.to_server.append(self.agent.join(self.status))

    def _exchange(self, connection):
        for message in self.world.deliver(connection.to_server):
            connection.server.receive(self, connection, message)
        for message in self.world.deliver(connection.to_agent):
            connection.last_received = self.world.now
            if isinstance(message, Heartbeat):
                connection.acknowledged = message.sent
            self.lease.renew(connection.acknowledged)
            if not self.lease.is_held(self.world.now):
                self.connection = None
                return
            if not isinstance(message, Heartbeat):
                self.handle(message)


class World:
    """The job's pods, a model of the operator that replaces them, and the faults to throw."""

    def __init__(self, seed):
        self.random = dice = random.Random(seed)
        self.nodes, self.now, self.status = dice.randint(2, 4), 0.0, History()
        self.policy = Policy(dice.randint(0, 4), dice.randint(0, 8), dice.randint(1, 5))
        self.pods = [Pod(self, node, 0) for node in range(self.nodes)]  # all that are alive
        self.current = self.pods[:]  # the latest of each node
        self.started, self.finished = set(), set()  # pairs of an attempt and a node
        self.crashed, self.restarted_on_request = set(), set()  # attempts
        self.replacements, self.faults = {}, []

    def run(self, faults, seconds):
        """Checks after each tick that only one attempt is alive, and returns the outcome."""
        for tick in itertools.count():
            self.now, coordinator = tick * TICK, self.current[0].server.coordinator
            assert self.now < seconds, f"no end: {coordinator.report().message}"
            if len(self.faults) < len(faults) and self.random.random() < 0.04:
                fault, pod = faults[len(self.faults)], self.random.choice(self.current)
                self.faults.append((self.now, fault.__name__, pod.node))
                if pod in self.pods and pod.node not in self.replacements:
                    fault(self, pod)
            self._operate()
            for pod in self.random.sample(self.pods, len(self.pods)):
                pod.tick()
            live = [pod.ranks for pod in self.pods if pod.has_live_ranks]
            assert len({(ranks.coordinator, ranks.attempt) for ranks in live}) <= 1
            if outcome := self.current[0].server.coordinator.outcome:
                return outcome
        raise AssertionError

    def deliver(self, queue):
        """Takes from the queue the messages that arrive in this tick: mostly all of them."""
        count = len(queue) if self.random.random() < 0.7 else self.random.randint(0, len(queue))
        return [queue.popleft() for _ in range(count)]

    def note_start(self, pod):
        """An attempt's number may be used again only if nobody but a lost node 0 heard of it."""
        if pod.node:
            assert (pod.ranks.attempt, pod.node) not in self.started
            self.started.add((pod.ranks.attempt, pod.node))

    # The operator and the kubelet

    def _operate(self):
        if self.random.random() < 0.2:
            self.status = self.status.merge(self.current[0].server.coordinator.history)
        for pod in self.pods[:]:
            if pod.agent.can_exit(pod.status) and self.random.random() < 0.3:
                self._end(pod, Cause.DISRUPTED)
        for node, (due, predecessor) in list(self.replacements.items()):
            if self.now >= due:
                del self.replacements[node]
                incarnation = self.current[node].incarnation + 1
                self.current[node] = Pod(self, node, incarnation, predecessor)
                self.pods.append(self.current[node])

    def _end(self, pod, cause):
        self.pods.remove(pod)
        self.status = self.status.merge(pod.message.history)
        if pod in self.current and pod.node not in self.replacements:
            self._replace(pod, cause, gone=True)

    def _replace(self, pod, cause, gone):
        known = Predecessor(Verdict(cause, node_index=pod.node), gone, pod.message.history.attempt)
        if gone and pod.predecessor and not pod.message.ran:
            known = pod.predecessor
        self.replacements[pod.node] = self.now + self.random.choice([1, 3, 40]), known

    # Faults

    def crash(self, pod):
        if pod.ranks and pod.ranks.is_training:
            self.crashed.add(pod.ranks.attempt)
            pod.ranks.failure = Verdict(Cause.EXIT_CODE, rank=pod.node)

    def crash_together(self, _):
        for pod in self.pods:
            self.crash(pod)

    def reset(self, pod):
        pod.connection = None

    def blip(self, pod):
        if all(self.now > other.cut_off_until + 3 for other in self.pods):  # or they would add up
            pod.cut_off_until = self.now + self.random.uniform(0, 12)

    def partition(self, pod):
        pod.cut_off_until = self.now + self.random.uniform(5, 60)

    def abandon(self, pod):
        """The pod is cut off for good, and replaced while its ranks may be running."""
        pod.cut_off_until = math.inf
        self._replace(pod, Cause.NODE_LOST, gone=False)

    def kill(self, pod):
        self._end(pod, Cause.NODE_LOST)

    def evict(self, pod):
        pod.handle(events.TerminationRequested())

    def request_restart(self, _):
        server = self.current[0].server
        attempt = server.coordinator.history.attempt
        if server.coordinator.request_restart(server.now):
            self.restarted_on_request.add(attempt)
