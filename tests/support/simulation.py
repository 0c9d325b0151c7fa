"""A whole job in virtual time: real coordinators, and models of everything around them."""

import itertools
import math
import random
from collections import deque

from rankwise.coordinator.state import Coordinator
from rankwise.protocol.history import History, Policy
from rankwise.protocol.messages import Action, Heartbeat, Join, NodeState, Predecessor, Store
from rankwise.protocol.timing import LEASE_SECONDS
from rankwise.protocol.verdict import Cause, SecondaryFailure, Verdict

TICK = 0.5


class Connection:
    """In order, as on TCP, but late, and now and then twice."""

    def __init__(self, host, now):
        self.host, self.heard, self.up, self.down, self.order = host, now, deque(), deque(), None


class Pod:
    def __init__(self, world, node, incarnation, predecessor=None):
        self.world, self.node, self.incarnation = world, node, incarnation
        self.predecessor, self.history, self.born = predecessor, world.status.brief(), world.now
        self.connection, self.acknowledged, self.newest = None, -math.inf, -1
        self.attempt, self.busy, self.done, self.failure, self.settled = (
            -1,
            False,
            False,
            None,
            None,
        )
        self.ends_at = self.kill_at = math.inf
        self.leaving_in, self.cut_until, self.grace, self.said = None, 0, 0, None
        self.coordinator = None if node else Coordinator(world.nodes, world.policy, world.status)
        self.agents, self.host = {}, None

    @property
    def state(self):
        facts = self.attempt, self.busy, self.done, self.failure, self.leaving_in
        return NodeState(*facts, Store(1), settled=self.settled)

    @property
    def is_training(self):
        return self.busy and not self.done and self.kill_at == math.inf

    def reaches(self, other):
        is_clear = max(self.cut_until, other.cut_until) <= self.world.now
        return other in self.world.pods and (other is self or is_clear)

    def stop(self, grace, verdict=None):
        if self.busy and self.kill_at == math.inf:
            self.failure = self.failure or (None if self.done else verdict)
            self.kill_at = self.world.now + self.world.random.choice([0, grace])

    def obey(self, order):
        self.history, self.grace = self.history.merge(order.history).brief(), order.grace
        if order.history.attempt > self.attempt and not self.busy:
            self.attempt, self.done, self.failure = order.history.attempt, False, None
            if order.action == Action.RUN and self.leaving_in:
                self.failure = Verdict(Cause.DISRUPTED, node_index=self.node)
            elif order.action == Action.RUN:
                self.world.starts(self)
                self.busy, self.predecessor, self.kill_at = True, None, math.inf
                self.ends_at = self.world.now + self.world.random.uniform(20, 40)
        self.settled = order.triage
        if order.action != Action.RUN:
            self.stop(order.grace)

    def run(self):
        now, world = self.world.now, self.world
        if self.is_training and not self.failure and now >= self.ends_at:
            self.done = True
            world.finished.add((self.attempt, self.node))
        if self.node and now - self.acknowledged >= LEASE_SECONDS:
            self.stop(self.grace, Verdict(Cause.NODE_LOST, secondary=SecondaryFailure.LOST_PEER))
        self.busy &= now < self.kill_at
        link, first = self.connection, world.current[0]
        if link and (link.host not in world.pods or now - link.heard > LEASE_SECONDS / 3):
            link = self.connection = None
        first = first if self.node else self
        if self.reaches(first) and (not link or link.host is not first):
            link = self.connection = Connection(first, now)
            facts = self.incarnation, f"{self.node}-{self.incarnation}", self.state, self.history
            link.up.append(Join(self.node, *facts, predecessor=self.predecessor))
            self.said = self.state
        if link:
            link.up.append(Heartbeat(now))
            if self.said != self.state or world.random.random() < 0.05:
                link.up.append(self.state)
                self.said = self.state
            if self.reaches(link.host):
                self._exchange(link)

    def _exchange(self, link):
        for message in self.world.deliver(link.up):
            link.host.serve(self, link, message)
        for message in self.world.deliver(link.down):
            link.heard = self.world.now
            if isinstance(message, Heartbeat):
                self.acknowledged = message.sent
            else:
                self.acknowledged = max(self.acknowledged, self.world.now - LEASE_SECONDS / 3)
                self.obey(message)

    def serve(self, pod, link, message):
        coordinator, now = self.coordinator, self.world.now - self.born
        if isinstance(message, Join):
            if not coordinator.join(message, now):
                self.agents[pod.node] = pod, link
        elif self.agents.get(pod.node) != (pod, link):
            return
        elif isinstance(message, Heartbeat):
            coordinator.heartbeat(pod.node, now)
            link.down.append(message)
        else:
            coordinator.update(pod.node, message, now)
        self.publish()

    def coordinate(self):
        for node, (pod, link) in list(self.agents.items()):
            if pod.connection is not link or pod not in self.world.pods:
                del self.agents[node]
                self.coordinator.disconnect(node)
        self.coordinator.tick(self.world.now - self.born)
        self.publish()

    def publish(self):
        order = self.coordinator.order()
        for node, (_, link) in self.agents.items():
            is_due = order != link.order or self.world.random.random() < 0.01
            if is_due and self.coordinator.applies_to(order, node):
                link.order = order
                link.down.append(order)


class World:
    def __init__(self, seed):
        self.random = dice = random.Random(seed)
        self.nodes, self.now, self.status = dice.randint(2, 4), 0.0, History()
        self.policy = Policy(dice.randint(0, 4), dice.randint(0, 8), dice.randint(1, 5))
        self.pods = [Pod(self, node, 0) for node in range(self.nodes)]
        self.current = self.pods[:]
        self.started, self.finished = set(), set()  # each is an attempt and a node
        self.crashed = set()  # attempts
        self.replacements, self.faults = {}, []

    def deliver(self, queue):
        count = len(queue) if self.random.random() < 0.7 else self.random.randint(0, len(queue))
        return [queue.popleft() for _ in range(count)]

    def starts(self, pod):
        """A number may be used again only if nobody but a lost node 0 ever heard of it."""
        if pod.node:
            assert (pod.attempt, pod.node) not in self.started
            self.started.add((pod.attempt, pod.node))
        pod.host = pod.connection.host

    def run(self, faults, seconds):
        """Checks after each tick that only one attempt is alive, and returns the outcome."""
        for tick in itertools.count():
            self.now = tick * TICK
            assert self.now < seconds, f"no end: {self.current[0].coordinator.report().message}"
            if len(self.faults) < len(faults) and self.random.random() < 0.04:
                fault, pod = faults[len(self.faults)], self.random.choice(self.current)
                self.faults.append((self.now, fault.__name__, pod.node))
                if pod in self.pods and pod.node not in self.replacements:
                    fault(self, pod)
            self._operate()
            for pod in self.random.sample(self.pods, len(self.pods)):
                pod.run()
                if pod.coordinator:
                    pod.coordinate()
            assert len({(it.host, it.attempt) for it in self.pods if it.busy and not it.done}) <= 1
            if outcome := self.current[0].coordinator.outcome:
                return outcome
        raise AssertionError

    def _operate(self):
        if self.random.random() < 0.2:
            self.status = self.status.merge(self.current[0].coordinator.history)
        for pod in self.pods[:]:
            if pod.leaving_in and not pod.busy and self.random.random() < 0.3:
                self._end(pod, Cause.DISRUPTED)
        for node, (due, predecessor) in list(self.replacements.items()):
            if self.now >= due:
                del self.replacements[node]
                self.current[node] = Pod(
                    self, node, self.current[node].incarnation + 1, predecessor
                )
                self.pods.append(self.current[node])

    def _end(self, pod, cause):
        self.pods.remove(pod)
        self.status = self.status.merge(pod.history)  # its termination message
        if pod in self.current and pod.node not in self.replacements:
            self._replace(pod, cause, gone=True)

    def _replace(self, pod, cause, gone):
        known = Predecessor(Verdict(cause, node_index=pod.node), gone, pod.history.attempt)
        due = self.now + self.random.choice([1, 3, 40])
        self.replacements[pod.node] = due, pod.predecessor if gone and pod.predecessor else known

    def crash(self, pod):
        if pod.is_training and not pod.failure:
            self.crashed.add(pod.attempt)
            pod.failure = Verdict(Cause.EXIT_CODE, rank=pod.node, node_index=pod.node)

    def crash_together(self, _):
        for pod in self.pods:
            self.crash(pod)

    def reset(self, pod):
        pod.connection = None

    def blip(self, pod):
        if all(self.now > it.cut_until + 3 for it in self.pods):  # or they would add up
            pod.cut_until = self.now + self.random.uniform(0, 12)

    def partition(self, pod):
        pod.cut_until = self.now + self.random.uniform(5, 60)

    def abandon(self, pod):
        """It is cut off for good, and replaced while its ranks may be running."""
        pod.cut_until = math.inf
        self._replace(pod, Cause.NODE_LOST, gone=False)

    def kill(self, pod):
        self._end(pod, Cause.NODE_LOST)

    def evict(self, pod):
        pod.leaving_in = 30
        pod.stop(30, Verdict(Cause.DISRUPTED, node_index=pod.node))
