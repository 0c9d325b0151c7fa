"""A model of what Kubernetes does with one pod, which has a machine to itself."""

import functools
import math

from rankwise.agent import events
from rankwise.protocol import codec, config
from rankwise.protocol.history import Policy
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod
from rankwise_operator.plan import names
from rankwise_operator.plan.merge import merge
from rankwise_operator.plan.template import coordinator_address
from tests.simulation.obstacles import OBSTACLES
from tests.simulation.worker import Worker

UNREADY_SECONDS = 6  # three failed readiness probes
# Kubernetes marks the pods of a silent machine unready after the first time, and deletes them after
# the second.
MACHINE_UNREADY_SECONDS, MACHINE_EVICTION_SECONDS = 50, 350


@functools.lru_cache
def _parse_policy(text):
    return codec.loads(Policy, text)


class Kubelet:
    """Starts and stops the pod's worker, and reports on it while the API server is in reach."""

    def __init__(self, world, manifest):
        self.world, self.pod = world, Pod(manifest)  # as this kubelet last saw it
        self.worker = None
        self.address = coordinator_address(manifest)
        self.network_down_until = self.machine_cut_off_until = self.heard_at = world.now
        self.island = None  # the pods that it reaches while its network is down
        self.started_at = self.ended_at = self.ready_changed_at = None
        self.exit_code, self.is_ready, self.had_lease_at = None, False, -math.inf
        self.kill_at = math.inf
        self.schedule_at = world.now + world.random.choice([0.5, 1, 3])
        is_slow = self.pod.incarnation and world.random.random() < 0.25
        self._obstacle = world.random.choice(OBSTACLES) if is_slow else None
        self._obstacle_ends = world.now + 40
        self._obeys_force = world.random.random() < 0.5
        self._reported = None

    @property
    def is_running(self):
        return self.started_at is not None and self.ended_at is None

    @property
    def is_reachable(self):
        return max(self.network_down_until, self.machine_cut_off_until) <= self.world.now

    def reaches(self, other):
        is_together = self.island and self.island is other.island
        return bool(is_together) or (self.is_reachable and other.is_reachable)

    @property
    def is_lost(self):
        return not self.stored or Pod(self.stored).is_lost

    @property
    def obstacle(self):
        """What keeps the pod from its next stage, if anything does."""
        obstacle = self._obstacle
        is_there = obstacle and self.ended_at is None and self.world.now < self._obstacle_ends
        return obstacle if is_there and obstacle.has_machine == bool(self.pod.machine) else None

    @property
    def stored(self):
        manifest = self.world.api.find("Pod", self.pod.name)
        return manifest if manifest and manifest["metadata"]["uid"] == self.pod.uid else None

    def read_policy(self):
        return _parse_policy(self.pod.manifest["metadata"]["annotations"][names.POLICY_ANNOTATION])

    def end(self, exit_code):
        self.ended_at, self.exit_code = self.world.now, exit_code

    def tick(self):
        if self.is_running:
            self._run_worker()
        if self.machine_cut_off_until <= self.world.now:
            self.heard_at = self.world.now
            self._sync(self.stored)
        elif stored := self.stored:
            self._act_for_silent_machine(stored)

    def _run_worker(self):
        now, worker = self.world.now, self.worker
        worker.tick()
        if worker.has_coordinator:
            self.had_lease_at = now
        if self.is_ready != (now - self.had_lease_at < UNREADY_SECONDS):
            self.is_ready, self.ready_changed_at = not self.is_ready, now
        if now >= self.kill_at:
            self.end(137)
        elif worker.can_exit and self.world.random.random() < 0.5:
            self.end(0 if worker.agent.has_succeeded or worker.agent.is_released else 1)

    def _sync(self, stored):
        now, api = self.world.now, self.world.api
        if stored and stored is not self.pod.manifest:
            self.pod = Pod(stored)
        pod = self.pod
        if not stored or pod.deletion_deadline is not None or pod.is_ended_by_operator:
            self._stop()
        elif self.obstacle:
            pass
        elif not pod.machine and now >= max(self.schedule_at, self.world.no_room_until):
            stored = api.put(merge(stored, {"spec": {"nodeName": f"machine-{pod.uid}"}}))
        elif pod.machine and self.started_at is None and self.ended_at is None:
            self._start()
        facts = self.started_at, self.ended_at, self.is_ready, self.obstacle
        if stored and facts != self._reported:
            self._reported = facts
            api.put(stored | {"status": self._status()})
            self.world.note_report(self)
        elif stored and self.ended_at is not None and pod.deletion_deadline is not None:
            api.delete_pod(stored, grace=0)

    def _start(self):
        api = self.world.api
        if (config_map := api.find("ConfigMap", self.pod.base_name)) and api.of_kind("Secret"):
            self.started_at = self.ready_changed_at = self.world.now
            self.worker = Worker(self, config_map["data"][config.JOB_FILE])

    def _stop(self):
        """After a deletion by force, the pod may still get all of its own grace."""
        if not self.is_running:
            self.ended_at = self.world.now if self.ended_at is None else self.ended_at
            return
        if self.kill_at == math.inf:
            self.worker.handle(events.TerminationRequested())
            self.kill_at = self.world.now + self.worker.job.pod_grace_seconds
        if self._obeys_force or self.pod.manifest["metadata"].get("deletionGracePeriodSeconds"):
            self.kill_at = min(self.kill_at, self.pod.deletion_deadline or math.inf)

    def _status(self):
        if self.obstacle:
            return {"phase": "Pending"} | self.obstacle.status
        if self.started_at is None:
            return {"phase": "Pending" if self.ended_at is None else "Failed"}
        is_ready = self.is_ready and self.is_running
        phase, state = "Running", {"running": {"startedAt": times.show(self.started_at)}}
        if not self.is_running:
            phase = "Failed" if self.exit_code else "Succeeded"
            ended = {"exitCode": self.exit_code, "finishedAt": times.show(self.ended_at)}
            message = self.worker.message and codec.dumps(self.worker.message)
            state = {"terminated": ended | {"message": message or ""}}
        changed = times.show(self.ready_changed_at)
        return {
            "phase": phase,
            "podIP": self.pod.uid,
            "conditions": [
                {"type": kind, "status": str(is_ready), "lastTransitionTime": changed}
                for kind in ("Ready", "ContainersReady")
            ],
            "containerStatuses": [
                {"name": "trainer", "containerID": "1", "ready": is_ready, "state": state}
            ],
        }

    def _act_for_silent_machine(self, stored):
        """What the node controller does."""
        silence, pod = self.world.now - self.heard_at, Pod(stored)
        if silence >= MACHINE_UNREADY_SECONDS and pod.condition("Ready").get("status") == "True":
            conditions = [
                pod.condition("Ready") | {"status": "False"},
                pod.condition("ContainersReady"),
            ]
            self._reported = None
            self.world.api.put(merge(stored, {"status": {"conditions": conditions}}))
        elif silence >= MACHINE_EVICTION_SECONDS and pod.deletion_deadline is None:
            self.world.api.delete_pod(stored)
