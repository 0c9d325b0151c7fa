"""How much longer a step takes under Rankwise than under torchrun.

A host's speed drifts by more than that from one minute to the next. So the same job runs under both
launchers, and the two take turns of about a second. All processes of the other job are stopped
meanwhile, so that each pays for its own launcher. A control adds 1% to Rankwise's steps in some of
its turns, which must show in the result.

The argument is how many pairs of jobs to start, one after another. Each gives one figure for each
case, so the standard error also covers the differences between one process and the next.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

PAIRS, ROUNDS, ADDED_SHARE = 8, 4, 0.01
# The start of a turn is left out, since timers that ran out during the pause all fire then. The
# rest is a whole period of the agent's heartbeat, and two of the probe's samples.
SETTLE_SECONDS, MEASURED_SECONDS = 0.25, 1.0
TIMEOUT_SECONDS, WARM_UP_STEPS, RANKS = 600, 10, 2
LOADED, CONTROL, LOADING = "Rankwise", "Rankwise with 1% added", "Rankwise while standbys load"


class Job:
    """The script under one launcher. Its processes are stopped, except during its turns."""

    def __init__(self, launcher: str, folder: Path, restarts: int, keeps: bool) -> None:
        self._starts, self._control = folder / "starts", folder / "control"
        self._output, self._snapshots = folder / "output", folder / "snapshots"
        self._starts.touch()
        self._snapshots.touch()
        command: list[str | Path] = [Path(sys.executable).with_name(launcher), "--standalone"]
        command += [f"--max-restarts={restarts}", f"--nproc-per-node={RANKS}"]
        command += [Path(__file__).with_name("step_time_job.py"), self._starts, self._control]
        command += [str(ADDED_SHARE), *([self._snapshots] if keeps else [])]
        with self._output.open("w") as output:
            self._launcher = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)

    @property
    def has_warmed_up(self) -> bool:
        return len(self._step_starts()) > WARM_UP_STEPS

    @property
    def steps_and_snapshots(self) -> tuple[int, int]:
        return len(self._step_starts()), self._snapshots.stat().st_size

    @property
    def has_standby(self) -> bool:
        return len(self._launcher.children()) > RANKS

    @property
    def has_loaded_standbys(self) -> bool:
        return "is ready for a warm restart" in self._output.read_text()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            self._check(time.monotonic() < deadline)
            time.sleep(0.1)

    def take_turn(self, is_control: bool = False) -> float:
        """Lets the job run for one turn, and returns its mean step time."""
        if is_control:
            self._control.touch()
        for process in reversed(self._processes()):
            process.resume()
        start = time.monotonic() + SETTLE_SECONDS
        time.sleep(SETTLE_SECONDS + MEASURED_SECONDS)
        self.pause()
        self._control.unlink(missing_ok=True)
        starts = [moment for moment in self._step_starts() if moment >= start]
        self._check(len(starts) > 1 and "attempt 0 failed" not in self._output.read_text())
        return (starts[-1] - starts[0]) / (len(starts) - 1)

    def pause(self) -> None:
        self._launcher.suspend()  # first, so that it starts no other process
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.pause()
            for process in self._processes():
                process.kill()
        self._launcher.wait()

    def _processes(self) -> list[psutil.Process]:
        return [self._launcher, *self._launcher.children(recursive=True)]

    def _step_starts(self) -> list[float]:
        return [float(line) for line in self._starts.read_text().split()]

    def _check(self, is_well: bool) -> None:
        if not is_well or self._launcher.poll() is not None:
            sys.exit(f"the job has failed, or is too slow. It said:\n{self._output.read_text()}")


@contextlib.contextmanager
def started(launcher: str, restarts: int = 1, keeps: bool = False) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(launcher, Path(folder), restarts, keeps)
        try:
            job.wait_until(lambda: job.has_warmed_up)
            yield job
        finally:
            job.kill()


def turns_of(ours: Job) -> Iterator[tuple[str, ...]]:
    """The cases to measure between two of torchrun's turns."""
    while not ours.has_loaded_standbys:
        yield (LOADING,)
    yield from [(LOADED, CONTROL), (CONTROL, LOADED)] * ROUNDS


def measure_pair() -> tuple[float, dict[str, float]]:
    """torchrun's step time, and each case's median ratio to the turns of torchrun around it."""
    ratios = defaultdict[str, list[float]](list)
    with started("torchrun") as theirs:
        theirs.pause()
        with started("rankwise-worker") as ours:
            ours.wait_until(lambda: ours.has_standby)
            ours.pause()
            baseline = [theirs.take_turn()]
            for cases in turns_of(ours):
                steps = {case: ours.take_turn(case == CONTROL) for case in cases}
                baseline.append(theirs.take_turn())
                for case, seconds in steps.items():
                    ratios[case].append(seconds / statistics.mean(baseline[-2:]))
                if len(baseline) * MEASURED_SECONDS > TIMEOUT_SECONDS:
                    sys.exit("the standbys never finished loading")
    medians = {case: statistics.median(values) for case, values in ratios.items()}
    return statistics.median(baseline), medians


def main(pairs: int) -> None:
    overheads, steps = defaultdict[str, list[float]](list), []
    for _ in range(pairs):
        step, ratios = measure_pair()
        steps.append(step)
        for case, ratio in ratios.items():
            overheads[case].append(ratio - 1)
        shown = "; ".join(f"{case} {ratio - 1:+.2%}" for case, ratio in ratios.items())
        print(f"  torchrun {1000 * step:.2f} ms; {shown}", flush=True)
    print(f"torchrun: {1000 * statistics.median(steps):.1f} ms for a step")
    for case, values in overheads.items():
        error = statistics.stdev(values) / len(values) ** 0.5 if values[1:] else float("nan")
        print(f"{case}: {statistics.mean(values):+.2%}, standard error {error:.2%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else PAIRS)
