"""All that `status` knows of a job at one moment."""

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rankwise.protocol.messages import Phase
from rankwise.protocol.queries import NodeView, Query, Trend
from rankwise.protocol.rank_state import RankActivity
from rankwise_cli.client import coordinator
from rankwise_cli.client.jobs import OUTAGE_SECONDS, Client
from rankwise_cli.client.logs import latest_pods
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import SUSPENDED
from rankwise_operator.decide.pods import Pod

POLL_SECONDS = 2.0

# The states in which a rank is shown.
RUNNING, WAITING, STILL, FAILED, LOST = "running", "waiting", "still", "failed", "lost"
STARTING, DONE, STOPPED = "starting", "done", "stopped"
# A node is shown as the first of these that any of its ranks is.
STATES = (FAILED, LOST, STILL, STARTING, WAITING, RUNNING, STOPPED, DONE)
_BY_ACTIVITY = {
    **dict.fromkeys((RankActivity.MOVING, RankActivity.UNPROBED), RUNNING),
    **dict.fromkeys(
        (RankActivity.IN_RENDEZVOUS, RankActivity.IN_COLLECTIVE, RankActivity.IN_UNRECORDED_CALL),
        WAITING,
    ),
    **dict.fromkeys((RankActivity.EXITED, RankActivity.LEFT_GROUP), DONE),
    RankActivity.LOST_PEER: STOPPED,
}


@dataclass(frozen=True)
class Node:
    """One node of a job, as `rankwise status` shows it."""

    index: int
    pod: str | None
    machine: str | None
    gpus: tuple[str, ...]
    ranks: tuple[str, ...]  # the state of each

    @property
    def state(self) -> str:
        return min(self.ranks, key=STATES.index)


@dataclass(frozen=True)
class Snapshot:
    """A job, each node's latest pod, and the coordinator's live view of each node."""

    job: TrainingJob
    pods: Mapping[int, Pod]
    views: Mapping[int, NodeView] = field(default_factory=dict)
    trend: Trend = Trend()
    unreachable: str | None = None  # why there are no views

    def nodes(self) -> list[Node]:
        return [self._node(index) for index in range(self.job.spec.nodes)]

    def data(self) -> Manifest:
        """For `-o json`: the TrainingJob, with the live details under `live`."""
        live = {
            "nodes": [vars(node) for node in self.nodes()],
            "trend": dataclasses.asdict(self.trend),
        }
        return self.job.manifest() | {"live": live | {"unreachable": self.unreachable}}

    def _node(self, index: int) -> Node:
        pod, view, procs = self.pods.get(index), self.views.get(index), self.job.spec.procs
        ranks = [self._state(pod, view)] * procs
        if view and view.is_connected and len(view.activities) == procs:
            ranks = [_BY_ACTIVITY.get(activity, STILL) for activity in view.activities]
        for failure in (
            self.job.status.failures[-1:] if self.job.status.phase == Phase.FAILED else ()
        ):
            if failure.rank is not None and failure.rank // procs == index:
                ranks[failure.rank % procs] = FAILED
            elif failure.rank is None and failure.node_index == index:
                ranks = [FAILED] * procs
        gpus = (view and view.gpus) or ("GPU",) * self.job.spec.gpus_per_node
        name, machine = (pod.name, pod.machine) if pod else (None, None)
        return Node(index, name, machine, gpus, tuple(ranks))

    def _state(self, pod: Pod | None, view: NodeView | None) -> str:
        """The state to show for a node's ranks when the coordinator gives none for each."""
        phase = self.job.status.phase
        if phase in (Phase.SUCCEEDED, Phase.FAILED, SUSPENDED):
            return DONE if phase == Phase.SUCCEEDED else STOPPED
        if pod and (pod.has_ended or pod.given_up or pod.deletion_deadline):
            return LOST
        if phase == Phase.RUNNING:
            return RUNNING if (view.is_connected if view else pod and pod.is_ready) else LOST
        is_ready = view.is_connected and not view.preparing if view else pod and pod.is_ready
        return WAITING if is_ready else STARTING


def poll_snapshots(client: Client, name: str) -> Iterator[Snapshot]:
    """Yields a snapshot every few seconds, until the job has ended.

    Once the first has been taken, it waits out an outage of the API server of up to OUTAGE_SECONDS.
    """
    last_answer = -math.inf
    while True:
        began = time.monotonic()
        try:
            snapshot = _take_snapshot(client, client.status(name))
        except ClusterError as error:
            if not error.may_pass or began - last_answer > OUTAGE_SECONDS:
                raise
        else:
            last_answer = time.monotonic()
            yield snapshot
            if snapshot.job.status.is_final:
                return
        # A large job's snapshot is slow. Pausing twice as long limits the load on its coordinator
        # and on the API server.
        time.sleep(max(POLL_SECONDS, 2 * (time.monotonic() - began)))


def _take_snapshot(client: Client, job: TrainingJob) -> Snapshot:
    pods = latest_pods(job, client.pods(job))
    if job.status.is_final or not (0 in pods and pods[0].is_running):
        return Snapshot(job, pods)
    try:
        answers = coordinator.ask(client, job, pods[0], Query())
    except coordinator.Unreachable as error:
        return Snapshot(job, pods, unreachable=str(error))
    views = {answer.node: answer for answer in answers if isinstance(answer, NodeView)}
    trend = next((answer for answer in answers if isinstance(answer, Trend)), Trend())
    return Snapshot(job, pods, views, trend)
