"""All that `status` knows of a job at one moment."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rankwise.protocol.messages import Phase
from rankwise.protocol.queries import NodeView, Query, Trend
from rankwise.protocol.rank_state import RankActivity
from rankwise.protocol.readings import GpuReading
from rankwise.protocol.timings import TimeSplit
from rankwise_cli.client import coordinator, size
from rankwise_cli.client.jobs import OUTAGE_SECONDS, Client
from rankwise_cli.client.logs import latest_pods
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.base import Manifest
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import HELD, SUSPENDED, Charts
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
# A pod that runs no node is shown as one of these, or as starting or lost.
READY, WARMING = "ready", "warming"


@dataclass(frozen=True)
class Node:
    """One node of a job, as `rankwise status` shows it."""

    index: int
    pod: str | None
    machine: str | None
    gpus: tuple[str, ...]
    ranks: tuple[str, ...]  # the state of each
    pod_index: int
    times: tuple[TimeSplit, ...] = ()  # of the ranks that have been measured
    gpu_readings: tuple[GpuReading, ...] = ()
    cpu_throttled: float | None = None

    @property
    def state(self) -> str:
        return min(self.ranks, key=STATES.index)

    def data(self) -> Manifest:
        times = [
            {"rank": split.rank, "work": split.work, "loader": split.loader, "peers": split.peers}
            for split in self.times
        ]
        return vars(self) | {"times": times, "gpu_readings": list(map(vars, self.gpu_readings))}


@dataclass(frozen=True)
class Spare:
    """A pod that runs no node: a spare, or one that the job is waiting for in order to grow."""

    pod_index: int
    pod: str | None
    machine: str | None
    gpus: tuple[str, ...]
    state: str


@dataclass(frozen=True)
class Snapshot:
    """A job, and for each pod index its latest pod and the coordinator's live view of that."""

    job: TrainingJob
    pods: Mapping[int, Pod]
    views: Mapping[int, NodeView] = field(default_factory=dict)
    trend: Trend = Trend()
    unreachable: str | None = None  # why there are no views

    @property
    def charts(self) -> Trend:
        """The coordinator's trend, or else the brief one that the job's status has kept."""
        return self.trend if self.trend.series else _kept_trend(self.job.status.charts or Charts())

    def nodes(self) -> list[Node]:
        return [self._node(index, pod) for index, pod in enumerate(self._pod_of_each_node())]

    def spares(self) -> list[Spare]:
        if self.job.status.is_final or self.job.status.phase == SUSPENDED:
            return []
        # After scaling down, pods that are no longer wanted stay until they are released.
        live = (index for index, pod in self.pods.items() if not pod.is_lost)
        idle = {*range(self.job.spec.pods), *live}.difference(self._pod_of_each_node())
        return [
            Spare(index, *self._place(index), self._spare_state(index)) for index in sorted(idle)
        ]

    def data(self) -> Manifest:
        """For `-o json`: the TrainingJob, with the live details under `live`."""
        live = {
            "nodes": [node.data() for node in self.nodes()],
            "spares": [vars(spare) for spare in self.spares()],
            "trend": dataclasses.asdict(self.charts),
        }
        return self.job.manifest() | {"live": live | {"unreachable": self.unreachable}}

    def _pod_of_each_node(self) -> list[int]:
        """By the coordinator's word if it gives one, since status may be an attempt behind."""
        live = {
            view.runs_node: pod for pod, view in self.views.items() if view.runs_node is not None
        }
        if live and live.keys() == set(range(len(live))):
            return [live[node] for node in range(len(live))]
        return size.assignment(self.job).pods

    def _node(self, index: int, pod_index: int) -> Node:
        pod, view, procs = self.pods.get(pod_index), self.views.get(pod_index), self.job.spec.procs
        ranks = [self._state(pod, view)] * procs
        if view and view.is_connected and len(view.activities) == procs:
            ranks = [_BY_ACTIVITY.get(activity, STILL) for activity in view.activities]
        status = self.job.status
        for failure in status.failures[-1:] if status.phase in (Phase.FAILED, HELD) else ():
            if failure.rank is not None and failure.rank // procs == index:
                ranks[failure.rank % procs] = FAILED
            elif failure.rank is None and failure.node_index == index:
                ranks = [FAILED] * procs
        readings = view.readings if view else None
        return Node(
            index,
            *self._place(pod_index),
            tuple(ranks),
            pod_index,
            view.splits if view else (),
            readings.gpus if readings else (),
            readings.cpu_throttled if readings else None,
        )

    def _place(self, pod_index: int) -> tuple[str | None, str | None, tuple[str, ...]]:
        """A pod's name, its machine and its GPUs."""
        pod, view = self.pods.get(pod_index), self.views.get(pod_index)
        gpus = (view and view.gpus) or ("GPU",) * self.job.spec.gpus_per_node
        return (pod.name, pod.machine, gpus) if pod else (None, None, gpus)

    def _spare_state(self, pod_index: int) -> str:
        pod, view = self.pods.get(pod_index), self.views.get(pod_index)
        if pod and pod.is_lost:
            return LOST
        if not view:
            return READY if pod and pod.is_ready else STARTING
        if not view.is_connected or view.preparing:
            return STARTING
        return WARMING if view.is_spare and not view.is_warm else READY

    def _state(self, pod: Pod | None, view: NodeView | None) -> str:
        """The state to show for a node's ranks when the coordinator gives none for each."""
        phase = self.job.status.phase
        if phase in (Phase.SUCCEEDED, Phase.FAILED, SUSPENDED, HELD):
            return DONE if phase == Phase.SUCCEEDED else STOPPED
        if pod and (pod.has_ended or pod.given_up or pod.deletion_deadline):
            return LOST
        if phase == Phase.RUNNING:
            return RUNNING if (view.is_connected if view else pod and pod.is_ready) else LOST
        is_ready = view.is_connected and not view.preparing if view else pod and pod.is_ready
        return WAITING if is_ready else STARTING


def _kept_trend(charts: Charts) -> Trend:
    series = {}
    for name, text in charts.series.items():
        with contextlib.suppress(ValueError):  # a later operator may write another form
            series[name] = tuple(filter(math.isfinite, map(float, text.split())))
    return Trend(charts.seconds, series)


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
    if job.status.is_final or not coordinator.pod_to_ask(job, pods):
        return Snapshot(job, pods)
    try:
        answers = coordinator.ask(client, job, pods, Query())
    except coordinator.Unreachable as error:
        return Snapshot(job, pods, unreachable=str(error))
    views = {answer.node: answer for answer in answers if isinstance(answer, NodeView)}
    trend = next((answer for answer in answers if isinstance(answer, Trend)), Trend())
    return Snapshot(job, pods, views, trend)
