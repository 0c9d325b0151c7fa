"""From saving an edit to the next step, on the test bed: `sync` against a new job."""

import contextlib
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.recovery.figures import Figures, take
from benchmarks.recovery.launchers import IMAGE, SCRIPTS
from benchmarks.recovery.trial import LOAD_SECONDS, RANKS
from tests.support.cluster import Cluster, Job, Namespace
from tests.support.users import User
from tests.support.waiting import until
from tests.support.warm import READY

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 5
MEASURE = "From the save to the next step"
AGAIN, SYNC, WATCH = "delete, and run again", "sync", "sync --watch"


class Project:
    """A user's folder with the benchmark's DDP script, and the job that runs it."""

    def __init__(self, ns: Namespace, folder: Path) -> None:
        self.user, self._job, self._out = User(ns, folder), Job(ns, "job"), folder / "out"
        self._out.mkdir()
        (self._out / "first-steps").touch()
        for name in ("ddp.py", "marks.py"):
            shutil.copy(SCRIPTS / name, self.user.folder)
        self._edits = self._ready_lines = 0

    def run(self) -> None:
        self._ready_lines = 0
        self.user(
            *("run", "--detach", "--name=job", "--nodes=2", "--procs=2", f"--image={IMAGE}"),
            *(f"--volume={self._out}:/out", "--", "python", "ddp.py"),
        )

    def run_again(self) -> None:
        self.user("delete", "job")
        self.run()

    def time_an_edit(self, ship: Callable[[], object]) -> float:
        """It first waits for the standbys, as they would have loaded while the user was typing."""
        job, earlier = self._job, self._first_steps
        job.until(lambda: job.logs().count(READY) >= self._ready_lines + 2, LOAD_SECONDS)
        self._ready_lines, steps = job.logs().count(READY), len(earlier())
        self._edits += 1
        script = (SCRIPTS / "ddp.py").read_text().replace("(32, 64)", f"({32 + self._edits}, 64)")
        (self.user.folder / "ddp.py").write_text(script)
        saved = time.time()
        ship()
        until(lambda: len(self._first_steps()) >= steps + RANKS, 120, job.describe)
        return max(self._first_steps()) - saved

    def _first_steps(self) -> list[float]:
        lines = (self._out / "first-steps").read_text().splitlines()
        return [float(line.split()[-1]) for line in lines]


@contextlib.contextmanager
def project(cluster: Cluster) -> Iterator[Project]:
    ns = Namespace(cluster, f"bench-{uuid.uuid4().hex[:6]}")
    cluster.kubectl("create", "namespace", ns.name)
    until(lambda: ns.get("serviceaccounts"))
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Project(ns, Path(folder))
        finally:
            cluster.kubectl("delete", "namespace", ns.name)


def measure(cluster: Cluster) -> Figures:
    figures: Figures = defaultdict(lambda: defaultdict(list))
    with project(cluster) as one, contextlib.closing(one.user) as user:
        one.run()
        for number in range(ROUNDS):
            found = {SYNC: one.time_an_edit(lambda: user("sync", "job"))}
            watcher = user.start("sync", "job", "--watch").says("watching")
            found[WATCH] = one.time_an_edit(lambda: None)
            watcher.says("runs revision").ctrl_c()
            found[AGAIN] = one.time_an_edit(one.run_again)
            print(f"round {number + 1}: {found}", flush=True)
            for way, seconds in found.items():
                figures[MEASURE][way].append(seconds)
    return figures


def main() -> None:
    medians = {way: statistics.median(runs) for way, runs in take(measure)[MEASURE].items()}
    for way in (SYNC, WATCH):
        print(f"{way}: {medians[AGAIN] / medians[way]:.1f} times faster")


if __name__ == "__main__":
    main()
