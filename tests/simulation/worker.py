"""The real state machines of an agent and a coordinator, with models of their ranks and sockets."""

import functools
import math
from collections import deque
from pathlib import Path

from rankwise.agent import events
from rankwise.agent.coordinator_client import recheck_seconds
from rankwise.agent.hosting import new_coordinator
from rankwise.agent.lease import RECONNECT_AFTER_SECONDS, Lease
from rankwise.agent.settings import Settings
from rankwise.agent.state import AgentState
from rankwise.protocol import codec
from rankwise.protocol.config import JobConfig, Variable
from rankwise.protocol.history import Policy
from rankwise.protocol.identity import NodePosition
from rankwise.protocol.messages import Dismissal, Heartbeat, Join, Order, Store, Succession
from rankwise.protocol.revisions import Revision
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.voters import Contact
from rankwise_operator.api.pod import trainer
from rankwise_operator.plan.template import node_count


class Ranks:
    """One node's processes in one attempt. Their SIGTERM handler is quick, slow or endless."""

    def __init__(self, world, position, attempt, server):
        self.world, self.position, self.attempt, self.server = world, position, attempt, server
        self.finish_at = world.now + world.random.uniform(20, 40) + world.extra_seconds
        if position.node == world.last_node:
            self.finish_at += world.last_node_seconds
        self.handler_seconds = world.random.choice([0, 0, 3, 60, math.inf])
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
            handled_at = self.stopped_at + (0 if self.is_done else self.handler_seconds)
            self.is_gone |= now >= min(self.kill_at, handled_at)


class Connection:
    """From an agent to a coordinator. Messages arrive in order, as on TCP, but may be late."""

    def __init__(self, worker, server, now):
        self.worker, self.server = worker, server
        self.to_server, self.to_agent = deque(), deque()
        self.agent_heard_at = self.server_heard_at = self.acknowledged = now
        self.last_order, self.stamp, self.is_closed_by_server = None, None, False


class Server:
    """The real coordinator in one pod, with a model of its sockets."""

    def __init__(self, worker):
        self.world, self.worker, self.epoch = worker.world, worker, worker.world.now
        self.coordinator = new_coordinator(worker.settings, worker.agent, self.epoch)
        self.agents = {}  # the connections, by pod
        self.failures_before_suspension = None
        self.is_running = True
        self.world.servers.append(self)

    @property
    def now(self):
        return self.world.now - self.epoch

    @property
    def is_active(self):
        return self.is_running and not self.coordinator.has_stepped_down

    @property
    def welcome(self):
        return self.coordinator.welcome(
            self.worker.settings.incarnation, self.worker.election.news(), self.now
        )

    def serve_observer(self):
        self.coordinator.observer_heartbeat(self.now)
        return self.coordinator.report()

    def announce_suspension(self):
        """It comes too late if the operator reaches this pod only after the ranks have stopped."""
        if not self.coordinator.is_suspending:
            self.coordinator.is_suspending = True
            self.failures_before_suspension = len(self.coordinator.history.failures)

    def receive(self, connection, message):
        pod, connection.server_heard_at = connection.worker.pod, self.world.now
        if isinstance(message, Join):
            self._admit(connection, message)
        elif self.agents.get(pod) is not connection:
            return
        elif isinstance(message, Heartbeat):
            self.coordinator.heartbeat(pod, self.now, message.stamp)
            connection.to_agent.append(Heartbeat(message.sent, self.now))
        elif isinstance(message, Policy):
            self._follow(message)
        else:
            self.coordinator.update(pod, message, self.now)
        self.send_order()

    def tick(self):
        for pod, connection in list(self.agents.items()):
            peer = connection.worker
            has_hung_up = peer.connection is not connection or not peer.kubelet.is_running
            is_silent = self.world.now - connection.server_heard_at >= LEASE_SECONDS
            if is_silent or (has_hung_up and peer.has_route_to(self.worker)):
                self.agents.pop(pod).is_closed_by_server = True
                self.coordinator.disconnect(pod)
        self._follow(self.worker.election.latest(self.worker.kubelet.read_policy()))
        self.coordinator.tick(self.now)
        self.send_order()
        if not self.is_active:
            self.is_running = False
            for connection in self.agents.values():
                connection.is_closed_by_server = True

    def send_order(self):
        """Whenever it has changed, and now and then a second time."""
        order, succession = self.coordinator.order(), self.coordinator.succession
        self.world.stopped_on_purpose |= {order.history.suspended} - {-1}
        for pod, connection in self.agents.items():
            is_due = order != connection.last_order or self.world.random.random() < 0.01
            if is_due and self.coordinator.applies_to(order, pod):
                if succession and order.successor.pod == pod:
                    connection.to_agent.append(succession)
                connection.last_order = order
                connection.to_agent.append(order)

    def _follow(self, policy):
        self.coordinator.follow(policy)
        for pod in [pod for pod in self.agents if not self.coordinator.members[pod].is_connected]:
            self.agents.pop(pod).is_closed_by_server = True

    def _admit(self, connection, join):
        if not self.is_active:
            connection.is_closed_by_server = True
        elif reason := self.coordinator.join(join, self.now):
            connection.to_agent.append(Dismissal(reason))
            connection.is_closed_by_server = True
        else:
            if previous := self.agents.get(join.node):
                previous.is_closed_by_server = True
            self.agents[join.node] = connection


class Worker:
    """One pod's process: the real agent's state machine and lease, in a model of their loop."""

    def __init__(self, kubelet, job_file):
        self.world, self.kubelet, pod = kubelet.world, kubelet, kubelet.pod
        self.pod, self.job = pod.node, codec.loads(JobConfig, job_file)
        self.settings = Settings(
            self.job,
            NodePosition(pod.node, node_count(pod.manifest), 1),
            token="",
            coordinator=kubelet.address,
            port=0,
            home=Path(),
            handover=pod.handover,
            incarnation=pod.incarnation,
            machine=pod.machine,
            ready_port=0,
        )
        policy, now = kubelet.read_policy(), self.world.now
        contact = policy.roster and Contact(pod.node, pod.incarnation, pod.uid, 0, pod.machine)
        self.agent = AgentState(self.settings, policy, pod.uid, now, contact)
        self.election = self.agent.election
        self.lease, self.connection, self.ranks, self.message = Lease(), None, None, None
        self._server = Server(self) if self.election.is_hosting else None
        self._rechecked_at, self._better = now, None
        self._warm_at = now + self.world.random.uniform(0, 10)
        env = {entry["name"]: entry.get("value") for entry in trainer(pod.manifest)["env"]}
        self.revision = Revision(int(env[Variable.REVISION]))
        self.revisions = {self.revision.number}  # all that it has had ready
        self._last_status = self.status

    @property
    def node(self):
        return self.agent.position.node

    @property
    def server(self):
        server = self._server if self._server and self._server.is_active else None
        self.election.is_hosting = server is not None
        return server

    @property
    def status(self):
        is_warm = self.world.now >= self._warm_at
        ranks = self.ranks and self.ranks.status
        return events.LocalStatus(
            ranks, store=Store(1), has_standbys=is_warm, revision=self.revision
        )

    @property
    def has_live_ranks(self):
        return self.ranks and not (self.ranks.is_gone or self.ranks.is_done)

    @property
    def has_coordinator(self):
        return self.lease.is_held(self.world.now) and not self.election.follows_candidate

    @property
    def can_exit(self):
        """An agent first sends its last state. A coordinator stays while others still need it."""
        connection, server = self.connection, self._server
        is_sending = connection and self.has_route_to(connection.server.worker)
        if not self.agent.can_exit(self.status) or (is_sending and connection.to_server):
            return False
        if not server or not server.is_running:
            return True
        has_orders = any(peer.to_agent for peer in server.agents.values())
        return not (has_orders or server.coordinator.has_ranks_on(server.agents))

    def has_route_to(self, other):
        return other is self or self.kubelet.reaches(other.kubelet)

    def handle(self, event):
        for effect in self.agent.handle(event, self.status, self.world.now):
            match effect:
                case events.SendState():
                    self._send(self.agent.node_state(self.status))
                case events.WriteTerminationMessage(message):
                    self.message = message
                case events.ForgetRanks():
                    assert not self.has_live_ranks
                    self.ranks = None
                case events.StartRanks(order):
                    assert self.message.ran
                    assert order.history.revision in self.revisions, self.world.thrown
                    attempt, server = order.history.attempt, self.connection.server
                    self.ranks = Ranks(self.world, self.agent.position, attempt, server)
                    self.world.note_start(self)
                case _ if self.ranks:
                    self.ranks.carry_out(effect)

    def tick(self):
        self.handle(events.LeaseChecked(self.lease.is_held(self.world.now)))
        if self.election.contact and self.election.note_own_policy(self.kubelet.read_policy()):
            self._send(self.election.news())
        wanted = self.agent.order.revision or self.revision
        if wanted.number > self.revision.number and self.world.random.random() < 0.3:
            self.revision = wanted
            self.revisions.add(wanted.number)
        if self.ranks:
            self.ranks.run()
            if self.ranks.is_done:
                self.world.finished.add((self.ranks.attempt, self.ranks.position))
        if self.status != self._last_status or self.world.random.random() < 0.05:
            self._last_status = self.status
            self.handle(events.StatusChanged())
        self._follow_best_coordinator()
        self._stay_connected()
        if connection := self.connection:
            self._send(Heartbeat(self.world.now, connection.stamp))
            if self.has_route_to(connection.server.worker):
                self._exchange(connection)
        if self._server and self._server.is_running:
            self._server.tick()

    def _send(self, message):
        if self.connection:
            self.connection.to_server.append(message)

    def _find(self, addresses, is_wanted):
        return self.world.find(addresses, self.has_route_to, is_wanted)

    def _follow_best_coordinator(self):
        now, election, own = self.world.now, self.election, self.server and self.server.welcome
        seconds = recheck_seconds(own, self.settings.position.nodes)
        if not self.connection or now - self._rechecked_at < seconds:
            return
        self._rechecked_at = now
        addresses = election.addresses(with_voters=not (own or election).has_quorum)
        if not (better := self._find(addresses, lambda one: election.prefers(one, own, now))):
            return
        if own and not election.contact:
            self.handle(Dismissal("a newer agent has taken over node 0"))
        elif own:
            server, self._better = self.server, better
            server.coordinator.step_down()
            server.send_order()
        else:
            self._better, self.connection = better, None

    def _stay_connected(self):
        now, election = self.world.now, self.election
        if connection := self.connection:
            host = connection.server.worker
            is_closed = connection.is_closed_by_server and not connection.to_agent
            was_reset = (is_closed or not host.kubelet.is_running) and self.has_route_to(host)
            if not (was_reset or now - connection.agent_heard_at > RECONNECT_AFTER_SECONDS):
                return
        self.connection, server, self._better = None, self._better, None
        if election.contact and self.agent.can_exit(self.status):
            return
        if not server and not self.server and election.should_host(now):
            self._server = Server(self)
        addresses = election.addresses(with_voters=True)
        accepts = functools.partial(election.accepts, now=now)
        if server := server or self.server or self._find(addresses, accepts):
            self.connection = Connection(self, server, now)
            self._send(self.agent.join(self.status, now))
            election.note_welcome(server.welcome, now)
            if election.contact:
                self._send(election.news())

    def _exchange(self, connection):
        if connection.server.worker.kubelet.is_running and connection.server.is_running:
            for message in self.world.deliver(connection.to_server):
                connection.server.receive(connection, message)
        else:
            connection.to_server.clear()
            connection.is_closed_by_server = True
        for message in self.world.deliver(connection.to_agent):
            connection.agent_heard_at = self.world.now
            if isinstance(message, Heartbeat):
                connection.acknowledged, connection.stamp = message.sent, message.stamp
            self.lease.renew(connection.acknowledged)
            if not self.lease.is_held(self.world.now):
                self.connection = None
                return
            self.election.note_message(self.world.now)
            if isinstance(message, Succession):
                self.election.succession = message
            elif not isinstance(message, Heartbeat):
                self.handle(message)
            if isinstance(message, Order) and message.successor:
                self.connection = None
                return
