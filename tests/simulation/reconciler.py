"""The real reconciler, with models of its work queue and of its connection to the coordinator."""

import asyncio
import math
from types import SimpleNamespace
from unittest import mock

from rankwise.protocol.timing import LEASE_SECONDS
from rankwise_operator.controller import reconcile
from rankwise_operator.controller.queue import Key
from rankwise_operator.observer import Choice
from rankwise_operator.plan.cluster_config import ClusterConfig
from tests.simulation.api import NAMESPACE

KEY = Key(NAMESPACE, "job")
_LOOP = asyncio.new_event_loop()


class Observer:
    """Has the attributes of the real one, and its real choice of a coordinator."""

    def __init__(self, world, contacts):
        self.world, self.choice = world, Choice(contacts, LEASE_SECONDS, world.now)
        self.server, self.heard_at = None, -math.inf
        self.report, self.is_connected, self.has_tried = None, False, False

    @property
    def pod(self):
        return self.choice.followed.pod if self.is_connected else None

    def follow(self, contacts):
        is_new, self.choice.contacts = contacts[:1] != self.choice.contacts[:1], contacts
        if self.is_connected and contacts and not self.choice.is_allowed(self.choice.followed):
            self.server, self.is_connected = None, False
        self.has_tried &= self.is_connected or not (is_new and contacts)

    def tick(self):
        now, choice = self.world.now, self.choice
        if not self.server:
            self._connect(choice.accepts)
        elif not self.report.has_quorum:
            self._connect(choice.prefers)
        if server := self.server:
            is_up = server.worker.kubelet.is_running and server.is_running
            if is_up and self._reaches(server.worker):
                self.report, self.heard_at = server.serve_observer(), now
                choice.note(self.report, now)
            elif self._reaches(server.worker) or now - self.heard_at >= choice.silence_seconds:
                self.server = None
        self.is_connected, self.has_tried = self.server is not None, True

    def _connect(self, is_wanted):
        now, addresses = self.world.now, self.choice.addresses
        if server := self.world.find(addresses, self._reaches, lambda one: is_wanted(one, now)):
            self.server, self.choice.followed = server, server.welcome

    def _reaches(self, worker):
        return worker.kubelet.is_reachable and self.world.operator_blind_until <= self.world.now


class Observers:
    """Holds the observer of the job's current placement, as the real one does."""

    def __init__(self, world):
        self.world, self.current, self.placement = world, None, None

    def follow(self, key, job, contacts, token):
        if self.placement != job.status.placed.number:
            self.current, self.placement = None, job.status.placed.number
        if self.current:
            self.current.follow(contacts)
        elif contacts:
            self.current = Observer(self.world, contacts)
        return self.current

    def announce_suspension(self, key):
        if self.current and self.current.is_connected:
            self.current.server.announce_suspension()

    def forget(self, key):
        self.current = None


class Operator:
    """One run of the operator's process. It makes a pass when something has changed or is due."""

    def __init__(self, world):
        self.world, self.observers = world, Observers(world)
        audit = SimpleNamespace(wake=None, record_read=lambda pods: None)
        with mock.patch.object(reconcile, "Observers", return_value=self.observers):
            self.reconciler = reconcile.Reconciler(world.api, b"key", ClusterConfig(), audit)
        self.seen, self.due_at = None, world.now

    def tick(self):
        world, followed = self.world, self.observers.current
        if followed:
            followed.tick()
        news = world.api.version, followed and (followed.report, followed.pod, followed.has_tried)
        if (news != self.seen or world.now >= self.due_at) and world.random.random() < 0.8:
            self.seen = news
            with (
                mock.patch.object(reconcile, "time", SimpleNamespace(time=lambda: world.now)),
                mock.patch.object(reconcile, "JOBS", _NO_METRICS),
            ):
                self.due_at = world.now + _LOOP.run_until_complete(self.reconciler.reconcile(KEY))


_NO_METRICS = SimpleNamespace(**dict.fromkeys(("count", "update", "forget"), lambda *_: None))
