"""One job, from its apply to its first step after one fault."""

import contextlib
import os
import signal
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.recovery.launchers import ELASTIC_TORCHRUNS, RANKWISE, Manifest, manifest
from rankwise.machine.memory import private_memory
from tests.support import disruptions
from tests.support.cluster import Cluster, Job, Namespace
from tests.support.elastic_cluster import place
from tests.support.waiting import until
from tests.support.warm import READY

RANKS = 4
GIVE_UP_SECONDS = 45
ELASTIC_GIVE_UP_SECONDS = 75  # since by default torchrun waits 30 s for further nodes
LOAD_SECONDS = 600  # standbys give way to the ranks, which leave a small machine little
REST_SECONDS = 10
MB = 10**6


class Trial:
    """Starts a job and waits until it is ready for a fault. Its methods then take a measure."""

    def __init__(
        self,
        ns: Namespace,
        launcher: str,
        words: Sequence[str],
        out: Path,
        spec: Manifest,
        machines: Sequence[str],
    ) -> None:
        self._ns, self._marks, self.launcher = ns, out / "first-steps", launcher
        self._marks.touch()
        applied = time.time()
        ns.create(manifest(launcher, words, out, spec, is_gated=bool(machines)))
        for index, machine in enumerate(machines[:2]):
            place(Job(ns, "job"), index, machine)
        until(self._has_full_size, 180, self._logs)
        self._earlier = len(self._first_steps())
        for index in range(2, len(machines)):
            place(Job(ns, "job"), index, machines[index])
        self.start_seconds = self._first_steps()[-1][2] - applied
        time.sleep(1)  # for the Trainer's checkpoint
        if launcher == RANKWISE:
            job, pods = Job(ns, "job"), 2 + spec.get("spareNodes", 0)
            job.until(lambda: job.logs().count(READY) >= pods, LOAD_SECONDS)
        self.ready_seconds = time.time() - applied - self.start_seconds

    def kill_a_rank(self) -> float | None:
        """The seconds until every rank has stepped again, unless that never happens."""
        pid = next(pid for rank, pid, _ in self._first_steps() if rank == RANKS - 1)
        # Either pod can have this rank, since the c10d rendezvous orders the nodes by itself.
        candidates = filter(
            None, (disruptions.processes(self._pod(node)).get(pid) for node in (1, 0))
        )
        victim = next(
            host_pid for host_pid in candidates if b"\0RANK=3\0" in _environment(host_pid)
        )
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        return self.recovery(killed)

    def delete_a_pod(self, node: int = 1, ranks: int = RANKS) -> float | None:
        """`ranks` is how many the job has afterwards."""
        pod, deleted = self._pod(node), time.time()
        disruptions.delete(self._ns, pod)
        return self.recovery(deleted, ranks)

    def pause_to_grow(self) -> float:
        """The seconds from the last step at half the size until every rank has stepped."""
        until(lambda: len(self._first_steps()) >= self._earlier + RANKS, LOAD_SECONDS, self._logs)
        last_step = self._marks.with_name(f"latest-step-of-{RANKS // 2}").stat().st_mtime
        return self._first_steps()[-1][2] - last_step

    def footprint(self) -> dict[str, float]:
        """The CPU and memory that launchers and standbys use. Node 0's includes the coordinator."""
        nodes, found = [disruptions.processes(self._pod(node)) for node in (0, 1)], {}
        before = [_cpu_seconds(pids[1]) for pids in nodes]
        time.sleep(REST_SECONDS)
        for node, pids in enumerate(nodes):
            share = (_cpu_seconds(pids[1]) - before[node]) / REST_SECONDS
            found[f"Node {node}'s launcher: CPU (% of a core)"] = 100 * share
            found[f"Node {node}'s launcher: resident memory (MB)"] = _resident(pids[1]) / MB
        for pid in nodes[0].values() if self.launcher == RANKWISE else ():
            if b"RANKWISE_STANDBY" in _environment(pid):
                found["A standby's resident memory (MB)"] = _resident(pid) / MB
                found["A standby's private memory (MB)"] = private_memory(pid) / MB
        return found

    def recovery(self, since: float, ranks: int = RANKS) -> float | None:
        """The seconds from that moment until so many new ranks have stepped."""
        limit = ELASTIC_GIVE_UP_SECONDS if self.launcher in ELASTIC_TORCHRUNS else GIVE_UP_SECONDS
        while time.time() < since + limit:
            if len(steps := self._first_steps()) >= self._earlier + ranks:
                self._earlier += ranks
                return steps[self._earlier - 1][2] - since
            time.sleep(0.2)
        return None

    def _has_full_size(self) -> bool:
        """An elastic job may have started on one node first."""
        return sorted(rank for rank, _, _ in self._first_steps()[-RANKS:]) == [*range(RANKS)]

    def _first_steps(self) -> list[tuple[int, int, float]]:
        lines = [line.split() for line in self._marks.read_text().splitlines()]
        steps = [(int(rank), int(pid), float(when)) for rank, pid, when in lines]
        return sorted(steps, key=lambda step: step[2])

    def _pod(self, node: int) -> Manifest:
        pods = sorted(self._ns.get("pods"), key=lambda pod: pod["metadata"]["name"])
        moved = (
            Job(self._ns, "job").status.get("movedNodes", {}) if self.launcher == RANKWISE else {}
        )
        return pods[next((int(index) for index in moved if moved[index] == node), node)]

    def _logs(self) -> str:
        return self._ns.kubectl("logs", "-l", "app=job", check=False).stdout


@contextlib.contextmanager
def trial(
    cluster: Cluster,
    launcher: str,
    words: Sequence[str],
    spec: Manifest | None = None,
    machines: Sequence[str] = (),
) -> Iterator[Trial]:
    """`spec` has further fields for Rankwise's job, and `machines` has the machine of each pod."""
    ns = Namespace(cluster, f"bench-{uuid.uuid4().hex[:6]}")
    cluster.kubectl("create", "namespace", ns.name)
    until(lambda: ns.get("serviceaccounts"))
    with tempfile.TemporaryDirectory() as out:
        try:
            yield Trial(ns, launcher, words, Path(out), spec or {}, machines)
        finally:
            ns.kubectl("delete", "trainingjobs,jobs", "--all", "--cascade=orphan")
            ns.kubectl("delete", "pods", "--all", "--grace-period=1")
            cluster.kubectl("delete", "namespace", ns.name, "--wait=false")


def _environment(pid: int) -> bytes:
    return Path(f"/proc/{pid}/environ").read_bytes()


def _cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def _resident(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
