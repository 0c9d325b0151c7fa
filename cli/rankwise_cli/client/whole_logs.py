"""The whole log of a job with `outputPath`: what the kubelets have, and the rest from the volume.

A log can be larger than memory, so its parts wait in a temporary folder until they are merged.
"""

import collections
import heapq
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from rankwise.protocol.outputs import LOG_START, LogFile
from rankwise_cli.client import kept_logs, log_join, volume
from rankwise_cli.client.api import Api
from rankwise_cli.client.log_lines import Filter, Line, Reader
from rankwise_cli.errors import ClusterError, InputError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.decide import incarnations, times
from rankwise_operator.decide.pods import Pod, current, in_placement
from rankwise_operator.plan import names, outputs

# The kubelet may note a container's start a little after the agent in it has noted its own.
_START_SLACK_SECONDS = 2
# How far a running pod's copy on the volume can be behind its log.
LAG_SECONDS = 2.0


@dataclass
class Source:
    """One pod whose kubelet has a log. `fetch` streams that, and `reader` is to parse it."""

    pod: Pod
    reader: Reader
    fetch: Callable[[], Iterator[bytes]]
    has_start: bool = False
    first_time: datetime | None = None  # of what the kubelet has
    last_time: datetime | None = None
    error: ClusterError | None = None
    copy: LogFile | None = None  # on the volume, if that has more

    @property
    def may_be_just_cut(self) -> bool:
        """Whether the kubelet may have dropped lines that are not on the volume yet."""
        first, last = self.first_time, self.last_time
        is_short = not (first and last) or (last - first).total_seconds() < LAG_SECONDS
        return is_short and not (self.has_start or self.error or self.pod.has_ended)


class WholeLogs:
    """Reads one job's logs once. It turns to the volume only if that can have more.

    `wants` says whether a pod index can have wanted lines.
    """

    def __init__(
        self,
        api: Api,
        job: TrainingJob,
        list_pods: Callable[[], list[Pod]],
        source_of: Callable[[Pod], Source],
        wanted: Filter,
        wants: Callable[[int], bool],
    ) -> None:
        self._api, self._job, self._list_pods, self._pods = api, job, list_pods, list_pods()
        self._sources = [source_of(pod) for pod in self._pods if wants(pod.node) and has_log(pod)]
        self._wanted, self._wants = wanted, wants
        self._folder = job.status.output_path or outputs.folder(job) or ""
        self._of_gone_pods: list[LogFile] = []

    def read(
        self, tail: int | None, last: int | None, on_wait: Callable[[str], None]
    ) -> Iterator[Line]:
        """Yields all lines or the last `tail`, for which each pod's `last` lines are enough."""
        try:
            with tempfile.TemporaryDirectory(prefix="rankwise-logs-") as temporary:
                self._spool = Path(temporary)
                self._fetch(self._sources)
                problem = self._download(last, on_wait) if self._needs_volume(tail) else None
                lines = self._merged()
                yield from lines if tail is None else collections.deque(lines, tail)
        except OSError as error:
            raise InputError(
                f"cannot hold the logs in temporary files ({error.strerror}); "
                "free some space, set TMPDIR to another folder, or give --tail"
            ) from None
        for source in self._sources:
            if source.error:
                yield _notice(f"cannot read the log of pod {source.pod.name}: {source.error}")
        if problem:
            yield _notice(f"cannot read the rest of the log from {self._folder}: {problem}")

    def _fetch(self, sources: Iterable[Source]) -> None:
        def fetch(source: Source) -> None:
            source.error, line = None, b""
            with (self._spool / source.pod.name).open("wb") as file:
                try:
                    for line in source.fetch():
                        file.write(line)
                        source.first_time = source.first_time or log_join.time_of(line)
                        source.has_start |= line.partition(b" ")[2].startswith(LOG_START.encode())
                except ClusterError as error:
                    if error.status in (401, 403):
                        raise
                    source.error = error
            source.last_time = log_join.time_of(line)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(fetch, sources))

    def _needs_volume(self, tail: int | None) -> bool:
        missing_until = max([self._gone_until(), *map(self._cut_at, self._sources)])
        if tail == 0 or missing_until == -math.inf:
            return False
        if tail is None or self._wanted.attempt is not None:
            return True
        logs = (self._new_reader(one.pod).read(self._lines(one.pod.name)) for one in self._sources)
        newest = heapq.nlargest(tail, (line.time for line in itertools.chain(*logs)))
        return len(newest) < tail or newest[-1].timestamp() < missing_until

    def _cut_at(self, source: Source) -> float:
        """Until when the kubelet lacks lines of this pod."""
        if source.error:
            return math.inf
        if source.has_start:
            return -math.inf
        if source.first_time:
            return source.first_time.timestamp()
        is_starting = self._job.status.attempt is None and not source.pod.has_ended
        return -math.inf if is_starting else math.inf

    def _gone_until(self) -> float:
        """Until when pods may have written whose log no kubelet has."""
        job, status = self._job, self._job.status
        if status.attempt is None and not (
            status.is_final or status.placed.number or self._sources
        ):
            return -math.inf
        present = in_placement(job, self._pods)
        latest, readable = current(present), {source.pod.name for source in self._sources}
        whole = collections.Counter(
            pod.node for pod in present if pod.name in readable or not pod.has_ended
        )
        until = -math.inf
        for index, had in enumerate(incarnations.count(job, present)):
            if self._wants(index) and (status.placed.number or whole[index] < max(had, 1)):
                successor = latest.get(index)
                if not successor or successor.name not in readable:
                    return math.inf
                until = max(until, successor.created + successor.grace)
        return until

    def _download(self, last: int | None, on_wait: Callable[[str], None]) -> str | None:
        """Returns why it has failed, if it has."""
        try:
            with volume.mounted(self._api, self._job, self._pods, on_wait=on_wait) as pod:
                if any(source.may_be_just_cut for source in self._sources):
                    time.sleep(LAG_SECONDS)
                # Twice as many, since the kubelet may have half of them.
                most = None if last is None else 2 * last
                kept_logs.download(self._api, pod, self._folder, self._choose, most, self._spool)
        except (ClusterError, InputError) as error:
            return str(error)
        # The kubelet may have begun a new file just now, and `follow` would show its lines again.
        self._fetch([one for one in self._sources if not (one.first_time or one.error)])
        return None

    def _choose(self, files: list[LogFile]) -> list[LogFile]:
        """Picks those of this job, and not of one that it has taken over from."""
        own = LogFile.of(self._job.metadata.name, names.uid(self._job), 0, 0, 0).job
        sources = {source.pod.name: source for source in self._sources}
        # A pod that has started meanwhile is not gone, and `follow` will show its lines.
        pods = {pod.name: pod for pod in self._list_pods() if has_log(pod) or not pod.has_ended}
        pods |= {name: source.pod for name, source in sources.items()}
        unmatched = collections.defaultdict(list)
        for pod in sorted(pods.values(), key=lambda pod: -pod.placement):
            unmatched[pod.node, pod.incarnation].append(pod)
        for file in sorted(files, key=lambda one: one.started, reverse=True):
            if file.job != own or not self._wants(file.pod):
                continue
            candidates = unmatched[file.pod, file.incarnation]
            if not (author := next((pod for pod in candidates if _has_written(pod, file)), None)):
                self._of_gone_pods.append(file)
                continue
            candidates.remove(author)
            if (source := sources.get(author.name)) and self._cut_at(source) > -math.inf:
                source.copy = file
        return [*self._of_gone_pods, *(source.copy for source in self._sources if source.copy)]

    def _merged(self) -> Iterator[Line]:
        logs = [
            self._new_reader(file.pod).read(log_join.join(self._lines(file.name), ()))
            for file in self._of_gone_pods
        ]
        for source in self._sources:
            lines = self._lines(source.pod.name)
            if source.copy and (self._spool / source.copy.name).exists():
                kept = self._lines(source.copy.name)
                # What came before an error is not the log's end, so the copy has more.
                lines = log_join.join(kept, () if source.error else lines)
                source.error = None
            logs.append(source.reader.read(lines))
        return heapq.merge(*logs, key=lambda line: line.time)

    def _new_reader(self, pod: Pod | int) -> Reader:
        return Reader(pod, self._job.status.failures, self._wanted, self._job.spec.procs)

    def _lines(self, name: str) -> Iterator[bytes]:
        """A file's whole lines. It is closed in between, since there may be thousands of files."""
        path, offset = self._spool / name, 0
        while path.exists():
            with path.open("rb") as file:
                file.seek(offset)
                lines, offset = file.readlines(32 * 1024), file.tell()
            if not lines:
                return
            yield from (line for line in lines if line.endswith(b"\n"))


def has_log(pod: Pod) -> bool:
    return "containerID" in pod.trainer


def _has_written(pod: Pod, file: LogFile) -> bool:
    """Whether the file, which has the pod's index and incarnation, was begun while it ran."""
    state = pod.termination or pod.trainer.get("state", {}).get("running", {})
    began = times.parse(state["startedAt"]) if state.get("startedAt") else pod.created
    ended = times.parse(state["finishedAt"]) if state.get("finishedAt") else math.inf
    return began - _START_SLACK_SECONDS <= datetime.fromisoformat(file.started).timestamp() <= ended


def _notice(text: str) -> Line:
    return Line(datetime.now(UTC), None, None, f"[rankwise] {text}")
