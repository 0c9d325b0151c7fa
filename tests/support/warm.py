"""Restarts a script once, warm or cold, and gives what it saw the second time."""

import contextlib
import json
import re
import textwrap
from pathlib import Path

from tests.support import jobs

# The script's own source comes first, and leaves what it has to tell in `seen`.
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
    def __init__(self, local, **env):
        self._local, self.folder, self._env = local, local.folder, env
        self.crash = self.folder / "crash"

    def write(self, name, source):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source))

    def script(self, source, afterwards="", name="train.py"):
        self.write(name, textwrap.dedent(source) + ENDING + afterwards)

    def library(self, name, source):
        self.write(f"site-packages/{name}.py", source)

    def start(self, warm=True, **spec):
        self.crash.unlink(missing_ok=True)
        job = jobs.manifest(failurePolicy={"maxRestarts": 1, "warmRestart": warm}, **spec)
        path = str(self.folder / "site-packages")
        return self._local.start(job, PYTHONPATH=path, CRASH=str(self.crash), **self._env)

    def warm(self, meanwhile=lambda: None, code=0, **spec):
        run = self.start(**spec).logs(READY, times=spec.get("nodes", 1))
        meanwhile()
        self.crash.touch()
        return run.finish(code)

    def cold(self, code=0, **spec):
        run = self.start(warm=False, **spec)
        self.crash.touch()
        return run.finish(code)


def seen(run):
    """By rank."""
    found = sorted(re.findall(r"^\[rank (\d+)\] seen (.*)$", run.output, re.M))
    assert found, run.output
    return [json.loads(text) for _, text in found]


def was_warm(run):
    return run.status["failures"][0]["warm"]


def standbys(run):
    """They are the processes that have volunteered to be killed for memory."""
    found = []
    for pid in run.processes():
        with contextlib.suppress(OSError):
            found += [pid] * (int(Path(f"/proc/{pid}/oom_score_adj").read_text()) == 1000)
    return found
