"""Merges the logs of a job's pods, and follows them as pods come and go."""

import collections
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from rankwise_cli.client.api import Api
from rankwise_cli.client.log_lines import Filter, Line, Reader
from rankwise_cli.errors import ClusterError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.paths import path
from rankwise_operator.api.pod import TRAINER
from rankwise_operator.decide import times
from rankwise_operator.decide.pods import Pod, current, in_placement

# Each takes a thread here and a connection at the API server.
MAX_FOLLOWED = 512
LOOK_SECONDS = 1.0
# After the job's end, for a pod on a dead machine.
QUIET_SECONDS = 10.0
# Fetched beyond a tail, since headings are not shown and the two streams are not quite in order.
_SPARE_LINES = 100


class _PodLog:
    def __init__(self, api: Api, job: TrainingJob, pod: Pod, wanted: Filter) -> None:
        self.is_complete = False
        self.thread = threading.Thread()
        self._api, self._pod, self._reader = api, pod, Reader(pod, job.status.failures, wanted)
        self._where = f"{path('Pod', job.metadata.namespace, pod.name)}/log"

    def read(self, has_ended: bool, **query: object) -> Iterator[Line]:
        """What is new since the last call."""
        since = self._reader.latest and times.show(self._reader.latest.timestamp())
        query |= {"container": TRAINER, "timestamps": True, "sinceTime": since}
        try:
            yield from self._reader.read(self._api.lines(self._where, **query))
        except ClusterError as error:
            if error.status in (401, 403) and "follow" not in query:
                raise
            if has_ended or "follow" not in query:
                text = f"[rankwise] cannot read the log of pod {self._pod.name}: {error}"
                yield Line(datetime.now(UTC), self._pod.node, None, text)
        self.is_complete = has_ended


class Logs:
    def __init__(
        self, api: Api, job: TrainingJob, wanted: Filter, list_pods: Callable[[], list[Pod]]
    ) -> None:
        self._api, self._job, self._wanted, self._list_pods = api, job, wanted, list_pods
        self._logs: dict[str, _PodLog] = {}
        self._news: queue.Queue[Line | TrainingJob | Exception] = queue.Queue(1000)
        self._is_closed = False

    def so_far(self, tail: int | None) -> Iterable[Line]:
        """In the order of their times."""
        last, is_whole = None if tail is None else tail + _SPARE_LINES, self._wanted == Filter()

        def read(pod: Pod) -> Iterable[Line]:
            lines = self._of(pod).read(pod.has_ended, tailLines=last if is_whole else None)
            return collections.deque(lines, last)

        with ThreadPoolExecutor(16) as pool:
            lines = itertools.chain(*pool.map(read, filter(_has_log, self._pods())))
        return collections.deque(sorted(lines, key=lambda line: line.time), tail)

    def follow(
        self, changes: Iterator[TrainingJob], on_status: Callable[[TrainingJob], None]
    ) -> Iterator[Line]:
        """In the order of their arrival, until the job is over."""
        self._relay(changes)
        heard, next_look, is_settled = time.monotonic(), 0.0, False
        try:
            while not (is_settled and self._job.status.is_final and self._is_over(heard)):
                if (began := time.monotonic()) >= next_look:
                    on_status(self._job)
                    if not is_settled or self._has_a_break():
                        is_settled = self._start_readers()
                    # To list a large job's pods is hard on the API server.
                    next_look = began + max(LOOK_SECONDS, 10 * (time.monotonic() - began))
                try:
                    news = self._news.get(timeout=0.1)
                except queue.Empty:
                    continue
                if isinstance(news, Exception):
                    raise news
                if isinstance(news, Line):
                    yield news
                else:
                    is_settled &= _shape(news) == _shape(self._job)
                    on_status(news)
                    self._job = news
                heard = time.monotonic()
        finally:
            self._is_closed = True

    def _pods(self) -> list[Pod]:
        nodes = {rank // self._job.spec.procs for rank in self._wanted.ranks}
        return [pod for pod in self._list_pods() if not nodes or pod.node in nodes]

    def _of(self, pod: Pod) -> _PodLog:
        if pod.name not in self._logs:
            self._logs[pod.name] = _PodLog(self._api, self._job, pod, self._wanted)
        return self._logs[pod.name]

    def _has_a_break(self) -> bool:
        return any(not (it.is_complete or it.thread.is_alive()) for it in self._logs.values())

    def _is_over(self, heard: float) -> bool:
        is_read = all(it.is_complete and not it.thread.is_alive() for it in self._logs.values())
        return (is_read or time.monotonic() - heard > QUIET_SECONDS) and self._news.empty()

    def _start_readers(self) -> bool:
        """Returns whether there is no pod whose log is yet to begin."""
        try:
            pods = [it for it in self._pods() if self._wanted.ranks or it.node < MAX_FOLLOWED]
        except ClusterError as error:
            if self._job.status.is_final or not error.may_pass:
                raise
            return False  # for as long as the job's watch puts up with it
        names = {pod.name for pod in pods}
        self._logs = {
            name: it for name, it in self._logs.items() if name in names or it.thread.is_alive()
        }
        for pod in filter(_has_log, pods):
            if not (log := self._of(pod)).is_complete and not log.thread.is_alive():
                log.thread = self._relay(log.read(pod.has_ended, follow=True))
        waiting = [
            it
            for it in latest_pods(self._job, pods).values()
            if it.holds_resources and not _has_log(it)
        ]
        return self._job.status.is_final or not waiting

    def _relay(self, source: Iterator[Line | TrainingJob]) -> threading.Thread:
        def tell(news: Line | TrainingJob | Exception) -> bool:
            while not self._is_closed:
                with contextlib.suppress(queue.Full):
                    self._news.put(news, timeout=LOOK_SECONDS)
                    return True
            return False

        def run() -> None:
            try:
                all(map(tell, source))
            except Exception as error:
                tell(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread


def latest_pods(job: TrainingJob, pods: Iterable[Pod]) -> dict[int, Pod]:
    return current(in_placement(job, pods))


def _has_log(pod: Pod) -> bool:
    return "containerID" in pod.trainer


def _shape(job: TrainingJob) -> object:
    """Changes whenever a pod is added."""
    return job.status.phase, job.status.incarnations, job.status.placed.number
