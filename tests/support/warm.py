"""Runs a script through one restart, warm or cold, and returns what it saw afterwards."""

import contextlib
import json
import re
import textwrap
from pathlib import Path

from tests.support import jobs

# Appended to each script, which must set `seen`. The first attempt takes steps until the crash file
# appears, and the second prints `seen`.
ENDING = """
import json, os, sys, time
import rankwise
step = 0
while os.environ["RANKWISE_ATTEMPT"] == "0":
    rankwise.report(step=(step := step + 1))
    time.sleep(0.02)
    if os.path.exists(os.environ["CRASH"]):
        os._exit(1)
print("seen", json.dumps(seen, default=repr))
"""
READY = "is ready for a warm restart"


class Project:
    """A folder with a script and fake installed libraries, which runs as a local job."""

    def __init__(self, local, **env):
        self._local, self.folder, self._env = local, local.folder, env
        self.crash = self.folder / "crash"

    def write(self, name, source):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source))

    def script(self, source, afterwards="", name="train.py"):
        """Writes a script from `source`, then `ENDING`, then `afterwards`."""
        self.write(name, textwrap.dedent(source) + ENDING + afterwards)

    def library(self, name, source):
        """Writes a module that counts as installed, so that a standby may import it."""
        self.write(f"site-packages/{name}.py", source)

    def start(self, warm=True, **spec):
        self.crash.unlink(missing_ok=True)
        job = jobs.manifest(failurePolicy={"maxRestarts": 1, "warmRestart": warm}, **spec)
        path = str(self.folder / "site-packages")
        return self._local.start(job, PYTHONPATH=path, CRASH=str(self.crash), **self._env)

    def warm(self, meanwhile=lambda: None, code=0, **spec):
        """Waits for the standbys, calls `meanwhile`, crashes the ranks and lets the job finish."""
        run = self.start(**spec).logs(READY, times=spec.get("nodes", 1))
        meanwhile()
        self.crash.touch()
        return run.finish(code)

    def cold(self, code=0, **spec):
        """Runs the job through the same crash with warm restarts turned off."""
        run = self.start(warm=False, **spec)
        self.crash.touch()
        return run.finish(code)


def seen(run):
    """The value of `seen` that each rank printed, in the order of the ranks."""
    found = sorted(re.findall(r"^\[rank (\d+)\] seen (.*)$", run.output, re.M))
    assert found, run.output
    return [json.loads(text) for _, text in found]


def was_warm(run):
    return run.status["failures"][0]["warm"]


def standbys(run):
    """The pids of the waiting standbys, which are recognised by their OOM score."""
    found = []
    for pid in run.processes():
        with contextlib.suppress(OSError):
            found += [pid] * (int(Path(f"/proc/{pid}/oom_score_adj").read_text()) == 1000)
    return found
