"""Merges the logs of a job's pods, and follows them as pods come and go."""

import collections
import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from rankwise_cli.client.api import Api
from rankwise_cli.client.log_lines import Filter, Line, Reader
from rankwise_cli.client.whole_logs import Source, WholeLogs, has_log
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.pod import TRAINER
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod, current, in_placement

# The most pods whose logs are followed. Each takes a thread, and a connection to the API server.
MAX_FOLLOWED = 512
POLL_SECONDS = 1.0
# How long to wait for more lines after the job has finished. A dead machine's log never ends.
QUIET_SECONDS = 10.0
# Extra lines for `--tail`, since headings are hidden and the streams are not quite in order.
_SPARE_LINES = 100


class _PodLog:
    """How far one pod's log has been read, and the thread that follows it.

    `is_complete` turns true after a read that began when the pod had already ended.
    """

    def __init__(self, api: Api, job: TrainingJob, pod: Pod, wanted: Filter) -> None:
        self.is_complete = False
        self.thread = threading.Thread()
        self._api, self._pod = api, pod
        self.reader = Reader(pod, job.status.failures, wanted, job.spec.procs)
        self._where = f"{path('Pod', job.metadata.namespace, pod.name)}/log"

    def fetch(self, **query: object) -> Iterator[bytes]:
        """Streams the kubelet's log, from about where `reader` has got to."""
        since = self.reader.latest and times.show(self.reader.latest.timestamp())
        query |= {"container": TRAINER, "timestamps": True, "sinceTime": since}
        return self._api.lines(self._where, **query)

    def read(self, has_ended: bool, **query: object) -> Iterator[Line]:
        """Yields the lines that are new since the last call."""
        try:
            yield from self.reader.read(self.fetch(**query))
        except ClusterError as error:
            if error.status in (401, 403) and "follow" not in query:
                raise
            if has_ended or "follow" not in query:
                text = f"[rankwise] cannot read the log of pod {self._pod.name}: {error}"
                yield Line(datetime.now(UTC), self._pod.node, None, text, self._pod.node)
        self.is_complete = has_ended


class Logs:
    """Reads the logs of one job for one command: first `so_far`, and then perhaps `follow`.

    While it follows, one thread for each pod and one for the job's watch feed a bounded queue, and
    only the caller's thread takes from it.
    """

    def __init__(
        self, api: Api, job: TrainingJob, wanted: Filter, list_pods: Callable[[], list[Pod]]
    ) -> None:
        self._api, self._job, self._wanted, self._list_pods = api, job, wanted, list_pods
        self._logs: dict[str, _PodLog] = {}
        self._arrivals: queue.Queue[Line | TrainingJob | Exception] = queue.Queue(1000)
        self._is_closed = False

    def so_far(
        self, tail: int | None, on_wait: Callable[[str], None] = lambda _: None
    ) -> Iterable[Line]:
        """The lines that exist now, or the last `tail` of them, sorted by time.

        `on_wait` is told what a pod that is needed to read the job's output folder is waiting for.
        """
        last, is_whole = None if tail is None else tail + _SPARE_LINES, self._wanted == Filter()
        if self._job.spec.output_path:
            return self._with_volume(tail, last if is_whole else None, on_wait)

        def read(pod: Pod) -> Iterable[Line]:
            lines = self._log_of(pod).read(pod.has_ended, tailLines=last if is_whole else None)
            return collections.deque(lines, last)

        with ThreadPoolExecutor(16) as pool:
            lines = itertools.chain(*pool.map(read, filter(has_log, self._pods())))
        return collections.deque(sorted(lines, key=lambda line: line.time), tail)

    def follow(
        self, changes: Iterator[TrainingJob], on_status: Callable[[TrainingJob], None]
    ) -> Iterator[Line]:
        """Yields new lines as they arrive, until the job has finished and its logs are read."""
        self._relay(changes)
        last_arrival, next_poll, has_all_readers = time.monotonic(), 0.0, False
        try:
            while not (
                has_all_readers and self._job.status.is_final and self._is_over(last_arrival)
            ):
                if (began := time.monotonic()) >= next_poll:
                    on_status(self._job)
                    if not has_all_readers or self._has_stopped_reader():
                        has_all_readers = self._start_readers()
                    # Listing a large job's pods is hard on the API server, so do it less often.
                    next_poll = began + max(POLL_SECONDS, 10 * (time.monotonic() - began))
                try:
                    arrival = self._arrivals.get(timeout=0.1)
                except queue.Empty:
                    continue
                if isinstance(arrival, Exception):
                    raise arrival
                if isinstance(arrival, Line):
                    yield arrival
                else:
                    has_all_readers &= _pods_version(arrival) == _pods_version(self._job)
                    on_status(arrival)
                    self._job = arrival
                last_arrival = time.monotonic()
        finally:
            self._is_closed = True

    def _with_volume(
        self, tail: int | None, last: int | None, on_wait: Callable[[str], None]
    ) -> Iterator[Line]:
        def source_of(pod: Pod) -> Source:
            log = self._log_of(pod)
            log.is_complete = pod.has_ended
            return Source(pod, log.reader, functools.partial(log.fetch, tailLines=last))

        wants = self._wanted_indices()
        whole = WholeLogs(self._api, self._job, self._list_pods, source_of, self._wanted, wants)
        return whole.read(tail, last, on_wait)

    def _wanted_indices(self) -> Callable[[int], bool]:
        """Tells whether the log of a pod with some index may have wanted lines."""
        nodes = self._wanted.all_nodes(self._job.spec.procs)
        if not nodes or (_can_move_nodes(self._job) and self._job.spec.pods <= MAX_FOLLOWED):
            return lambda _: True
        return _known_pods_of(self._job, nodes).__contains__

    def _pods(self) -> list[Pod]:
        wants = self._wanted_indices()
        return [pod for pod in self._list_pods() if wants(pod.node)]

    def _log_of(self, pod: Pod) -> _PodLog:
        if pod.name not in self._logs:
            self._logs[pod.name] = _PodLog(self._api, self._job, pod, self._wanted)
        return self._logs[pod.name]

    def _has_stopped_reader(self) -> bool:
        """Whether a reader has stopped before the end of its log, and must be started again."""
        return any(not (log.is_complete or log.thread.is_alive()) for log in self._logs.values())

    def _is_over(self, last_arrival: float) -> bool:
        """Whether all logs are read, or nothing has arrived for `QUIET_SECONDS`."""
        is_read = all(log.is_complete and not log.thread.is_alive() for log in self._logs.values())
        is_quiet = time.monotonic() - last_arrival > QUIET_SECONDS
        return (is_read or is_quiet) and self._arrivals.empty()

    def _start_readers(self) -> bool:
        """Starts a reader for each log that lacks one. Returns whether every log has begun."""
        is_narrowed = self._wanted.ranks or self._wanted.nodes
        try:
            pods = [pod for pod in self._pods() if is_narrowed or pod.node < MAX_FOLLOWED]
        except ClusterError as error:
            if self._job.status.is_final or not error.may_pass:
                raise
            return False  # try again; the job's watch gives up if the outage lasts
        names = {pod.name for pod in pods}
        self._logs = {
            name: log for name, log in self._logs.items() if name in names or log.thread.is_alive()
        }
        for pod in filter(has_log, pods):
            if not (log := self._log_of(pod)).is_complete and not log.thread.is_alive():
                log.thread = self._relay(log.read(pod.has_ended, follow=True))
        waiting = [
            pod
            for pod in latest_pods(self._job, pods).values()
            if pod.holds_resources and not has_log(pod)
        ]
        return self._job.status.is_final or not waiting

    def _relay(self, source: Iterator[Line | TrainingJob]) -> threading.Thread:
        """Starts a thread that puts what `source` yields or raises into the queue."""

        def put(arrival: Line | TrainingJob | Exception) -> bool:
            while not self._is_closed:
                with contextlib.suppress(queue.Full):
                    self._arrivals.put(arrival, timeout=POLL_SECONDS)
                    return True
            return False

        def run() -> None:
            try:
                all(map(put, source))
            except Exception as error:
                put(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread


def latest_pods(job: TrainingJob, pods: Iterable[Pod]) -> dict[int, Pod]:
    """Each index's latest pod in the job's current placement."""
    return current(in_placement(job, pods))


def _can_move_nodes(job: TrainingJob) -> bool:
    """Whether some node may have run in a pod with another index."""
    spec, status = job.spec, job.status
    has_moved = status.moved_nodes or any(one.pod_index is not None for one in status.failures)
    return bool(spec.is_elastic or has_moved)


def _known_pods_of(job: TrainingJob, nodes: set[int]) -> set[int | None]:
    """The indices of the pods that status shows to have run these nodes."""
    moved = job.status.moved_nodes or {}
    return {
        *nodes,
        *(int(pod) for pod, node in moved.items() if node in nodes),
        *(failure.pod_index for failure in job.status.failures if failure.node_index in nodes),
    }


def _pods_version(job: TrainingJob) -> object:
    """A value that changes whenever the job gets a new pod, or a node moves to another."""
    status = job.status
    return status.phase, status.incarnations, status.placed.number, status.moved_nodes
