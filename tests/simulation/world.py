"""One job in virtual time, with what must stay true of it after every event.

The agents' and coordinators' state machines and the operator's reconciler are the real ones. Around
them are models of what does I/O: the ranks, the connections, the kubelets and the API server.
"""

import itertools
import random
import re

from rankwise_operator.api.base import KIND
from rankwise_operator.api.status import Status
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan.merge import merge
from tests.simulation.api import Api
from tests.simulation.kubelet import Kubelet
from tests.simulation.reconciler import Operator
from tests.support.jobs import stored

TICK = 0.5
# How long a status may lag behind a wait, while the operator is up. The first is the time that it
# takes to notice a silent machine, and the second the time between looks at a pod's events.
SILENCE_SECONDS, OBSTACLE_SECONDS = 70, 10
NAMES_A_WAIT = re.compile(
    "waiting (for|until)|stopping attempt|backing off|trying again at|set suspend to false"
    "|cannot (be scheduled|start|reach the coordinator)|refused|FailedMount|held until"
)


def _is_abandoned(worker):
    """The documented limit: a majority that is cut off from the cluster cannot hear of its end.

    That is so when a user deletes its pods or suspends the job. The operator's own giving up on a
    pod is no excuse.
    """
    server = worker.ranks.server
    host = server.worker.kubelet
    is_deaf = host.machine_cut_off_until > worker.world.now and worker.world.is_elastic
    is_ended = not host.stored or (
        (host.is_lost or Pod(host.stored).is_ended_by_operator) and not Pod(host.stored).given_up
    )
    return is_deaf and is_ended and host.island and server.coordinator.pods.has_backing(server.now)


class World:
    """The cluster, and a record of what really happened, to compare the job's status with."""

    def __init__(self, seed, is_elastic=False):
        self.random = dice = random.Random(seed)
        self.nodes, self.now = dice.randint(2, 4), 0.0
        # One node finishes so much later than the others, as when it writes the last checkpoint.
        self.last_node, self.last_node_seconds = dice.choice([0, 0, 0, 1]), dice.choice([0, 90])
        self.policy = {
            "maxRestarts": dice.randint(0, 4),
            "maxDisruptions": dice.randint(0, 8),
            "stopGraceSeconds": dice.choice([1, 5, 60]),
        }
        template = {"spec": {"terminationGracePeriodSeconds": dice.choice([30, 120])}}
        size, self.is_elastic, self.extra_seconds = {"nodes": self.nodes}, is_elastic, 0
        if is_elastic:  # its attempts are longer, so that it has the time to grow
            nodes, self.extra_seconds = dice.randint(1, 5), dice.choice([0, 60])
            least = dice.choice([nodes, dice.randint(1, nodes)])
            spares = dice.choice([0, 1, 2] if least < nodes else [1, 1, 2, 3])
            size = {"nodes": nodes, "minNodes": least, "spareNodes": spares}
        self.api = Api(self)
        self.api.put(stored(**size, failurePolicy=self.policy, template=template).manifest())
        self.servers = []  # every coordinator that has ever run
        self.no_room_until = 0  # no pod gets a machine before then
        self.kubelets, self.operator = {}, None  # the former by the pod's UID
        self.operator_down_until = self.operator_blind_until = self.quota_full_until = 0
        self.started = set()  # pairs of a worker and an attempt
        self.finished = set()  # pairs of an attempt and a node's position
        self.crashed = set()  # attempts
        self.stopped_on_purpose = set()  # attempts
        self.has_outcome = False  # some pod's status has said that the job is over
        self.thrown, self.planned = [], []  # faults: for a failed test's report, and still to come
        self.status, self._stored_status = Status(), None
        self._explained_at = self._obstacle_named_at = 0

    @property
    def job(self):
        return self.api.find(KIND, "job")

    @property
    def workers(self):
        return [kubelet.worker for kubelet in self.kubelets.values() if kubelet.is_running]

    def edit(self, **spec):
        generation = self.job["metadata"].get("generation", 0) + 1
        self.api.put(merge(self.job, {"metadata": {"generation": generation}, "spec": spec}))

    def later(self, seconds, action):
        self.planned.append((self.now + seconds, action))

    def find(self, addresses, reaches, is_wanted):
        """A wanted coordinator behind any of these addresses, as `discovery.find` gives one."""
        for host, _ in self.random.sample(addresses, len(addresses)):
            worker = self._worker_at(host, reaches)
            if worker and not worker.server and (redirect := worker.election.redirect):
                worker = self._worker_at(redirect.host, reaches)
            if worker and (server := worker.server) and is_wanted(server.welcome):
                return server
        return None

    def _worker_at(self, host, reaches):
        """A pod's IP is its UID."""
        kubelet = self.kubelets.get(host)
        worker = kubelet.is_running and kubelet.worker if kubelet else self._behind_service(host)
        return worker if worker and reaches(worker) else None

    def _behind_service(self, address):
        """The worker that the Service with this cluster IP selects, if there is one."""
        for service in self.api.of_kind("Service"):
            if service["spec"]["clusterIP"] == address:
                selector = service["spec"]["selector"].items()
                for kubelet in self.kubelets.values():
                    is_selected = selector <= kubelet.pod.manifest["metadata"]["labels"].items()
                    if is_selected and kubelet.is_running and kubelet.stored:
                        return kubelet.worker
        return None

    def deliver(self, queue):
        """Takes from the queue the messages that arrive in this tick: mostly all of them."""
        count = len(queue) if self.random.random() < 0.7 else self.random.randint(0, len(queue))
        return [queue.popleft() for _ in range(count)]

    def run(self, faults, seconds):
        """Throws the faults at random times and pods, and returns the job's final status."""
        faults = list(faults)
        for tick in itertools.count():
            self.now = tick * TICK
            assert self.now < seconds, f"no end: {self.status.message}; after {self.thrown}"
            if faults and self.workers and self.random.random() < 0.04:
                fault, worker = faults.pop(0), self.random.choice(self.workers)
                self.thrown.append((self.now, fault.__name__, worker.kubelet.pod.name))
                fault(self, worker.kubelet)
            self._tick()
            self._check()
            if self.status.is_final and not any(worker.has_live_ranks for worker in self.workers):
                return self.status
        raise AssertionError

    def delete_pods_of_finished_job(self):
        """They must go, and no new one may come."""
        self.operator, self.operator_down_until, self.planned = None, 0, []
        for pod in self.api.of_kind("Pod"):
            self.api.delete_pod(pod, grace=0)
        for _ in range(20):
            self.now += TICK
            self._tick()
            self._check()
        assert self.api.of_kind("Pod") == [], self.thrown

    def _tick(self):
        for entry in [entry for entry in self.planned if entry[0] <= self.now]:
            self.planned.remove(entry)
            entry[1]()
        if self.now < self.operator_down_until:
            self.operator = None
        else:
            self.operator = self.operator or Operator(self)
            self.operator.tick()
        for pod in self.api.of_kind("Pod"):
            if pod["metadata"]["uid"] not in self.kubelets:
                self.kubelets[pod["metadata"]["uid"]] = Kubelet(self, pod)
        for kubelet in self.random.sample(list(self.kubelets.values()), len(self.kubelets)):
            kubelet.tick()

    # The invariants. Each is checked whenever something happens that could break it.

    def note_start(self, worker):
        """An attempt's number may be used again only if all who had heard of it are lost."""
        attempt = worker.ranks.attempt
        assert self.status.phase != "Succeeded", f"it runs again after {self.thrown}"
        assert (worker, attempt) not in self.started, self.thrown
        assert all(failure.attempt < attempt for failure in self.status.failures), self.thrown
        self.started.add((worker, attempt))
        live = [one.ranks for one in self.workers if one.has_live_ranks and not _is_abandoned(one)]
        positions = [ranks.position for ranks in live]
        attempts = {(ranks.server, ranks.attempt) for ranks in live}
        assert len(attempts) <= 1, f"two live attempts at {self.now} s, after {self.thrown}"
        assert len({position.node for position in positions}) == len(positions), self.thrown
        assert len({position.nodes for position in positions}) <= 1, self.thrown

    def note_report(self, kubelet):
        """An outcome does not count if its pod has been replaced, or if a release has caused it."""
        message, pod, placed = (
            kubelet.worker and kubelet.worker.message,
            kubelet.pod,
            self.status.placed,
        )
        if not (message and message.outcome) or kubelet.is_running:
            return
        is_replaced = pod.placement < placed.number or any(
            (other.node, other.placement) == (pod.node, pod.placement)
            and other.incarnation > pod.incarnation
            for other in (other.pod for other in self.kubelets.values())
        )
        is_our_doing = placed.releasing and message.outcome == "Failed"
        self.has_outcome |= not (is_replaced or is_our_doing)

    def note_new_pod(self):
        is_over = self.has_outcome or self.status.is_final
        assert not is_over, f"a finished job runs again at {self.now} s, after {self.thrown}"

    def _check(self):
        if (written := self.job.get("status")) is not self._stored_status:
            old, self._stored_status = self.status, written
            self.status = Status.model_validate(written)
            self._check_status(old, self.status)
        self._check_message(self.status)

    def _check_message(self, status):
        """A job that neither trains nor has finished says what it waits for."""
        says_why = NAMES_A_WAIT.search(status.message)
        complaint = self.now, status.message, self.thrown
        assert says_why or not status.message or status.phase == "Running" or status.is_final, (
            complaint
        )
        is_training = any(worker.ranks and worker.ranks.is_training for worker in self.workers)
        if says_why or is_training or status.is_final or not self.operator:
            self._explained_at = self.now
        assert self.now - self._explained_at < SILENCE_SECONDS, complaint

        # If a pod's obstacle is all that is in the way, the message is about that.
        latest = {kubelet.pod.node: kubelet for kubelet in self.kubelets.values()}.values()
        behind = [kubelet for kubelet in latest if not kubelet.is_running or kubelet.is_lost]
        spec = self.job["spec"]
        needs_all = len(latest) == spec.get("minNodes", spec["nodes"])
        obstacle = needs_all and len(behind) == 1 and behind[0].obstacle
        is_due = obstacle and self.operator and status.phase == "Restarting"
        if not is_due or status.placed.releasing or obstacle.words in status.message:
            self._obstacle_named_at = self.now
        assert self.now - self._obstacle_named_at < OBSTACLE_SECONDS, complaint

    def _check_status(self, old, new):
        assert not old.is_final or new.phase == old.phase, self.thrown
        failed = [failure.attempt for failure in new.failures]
        assert failed == sorted(set(failed)), f"two verdicts on one attempt, after {self.thrown}"
        assert old.restarts <= new.restarts <= len(self.crashed), self.thrown
        # A suspension's own stop takes the place of the last verdict in the termination messages.
        may_have_failed = max(max(failed, default=-1) + 1, new.placed.suspended_attempt)
        assert new.restarts + new.disruptions <= may_have_failed, self.thrown
        if not new.is_final:
            assert old.placed.running_seconds <= new.placed.running_seconds, self.thrown
        ordered = [server.coordinator.history.attempt for server in self.servers]
        is_real = new.attempt is None or new.attempt <= max(ordered)
        assert is_real, f"attempt {new.attempt} never ran, after {self.thrown}"
