"""Runs the real commands as processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from rankwise.agent.process.process_tree import ProcessTree
from tests.support.waiting import until

DRIVER = Path(__file__).with_name("local_driver.py")


class Run:
    """One command that has been started, with its output and the job's final status.

    Its processes inherit a variable with a unique value, by which they can all be found. The word
    `{result}` in the command is replaced by the file from which `status` is read.
    """

    def __init__(self, command, folder, env):
        self._mark = str(uuid.uuid4())
        self.log = folder / f"{self._mark}.log"
        self.result = folder / f"{self._mark}.json"
        command = [self.result if word == "{result}" else word for word in command]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "TMPDIR": str(folder), "TEST_RUN": self._mark, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_bytes().decode()

    @property
    def status(self):
        return json.loads(self.result.read_text())["status"]

    @property
    def warnings(self):
        """The message of each warning in the status, by its reason."""
        return {one["reason"]: one["message"] for one in self.status.get("warnings", [])}

    def said(self, pattern):
        """The ranks that wrote a line matching the pattern, once for each line."""
        return sorted(map(int, re.findall(rf"^\[rank (\d+)\] (?:{pattern})$", self.output, re.M)))

    def wait_for(self, pattern, times=1):
        """Waits until ranks have written this many lines that match the pattern."""
        until(lambda: len(self.said(pattern)) >= times, 120, lambda: self.output)
        return self

    def logs(self, text, times=1, seconds=120):
        """Waits until the output, from ranks or from Rankwise, has the text this many times."""
        until(lambda: self.output.count(text) >= times, seconds, lambda: self.output)
        return self

    def finish(self, code=0):
        """Waits for the command, and checks its exit code and that it has left no process."""
        assert self.process.wait(240) == code, self.output
        assert self.processes() == []
        return self

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def agent(self, pod):
        """The pid of the agent with this pod index, once there is one."""

        def find():
            for process in ProcessTree().family(self.process.pid):
                is_agent = process.is_python and "".join(process.command).endswith("worker.zip")
                if is_agent and f"NODE_RANK={pod}" in process.environment:
                    return process.pid
            return None

        return until(find, 60, lambda: self.output)

    def processes(self):
        """Everything that this run started and that is still alive."""
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # it has just ended
                if self._mark.encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(int(pid))
        return found


class SteeredRun(Run):
    """A local job that a test can scale, and whose `status` can be read while it runs."""

    def __init__(self, file, folder, env, held):
        self._file, self._orders = file.with_suffix(".orders"), {"size": None, "held": []}
        self.hold(*held)
        super().__init__([sys.executable, DRIVER, file, "{result}", self._file], folder, env)

    def hold(self, *pods):
        """From now on these pod indices, and no others, get no new agent."""
        self._order(held=pods)

    def scale(self, nodes, **others):
        """Takes the arguments of `Supervisor.scale`. It does not wait."""
        self._order(size={"nodes": nodes, **others})

    def wait_for_status(self, seconds=120, **fields):
        """Waits until the status has these values, as in `phase="Running", spareNodes=1`."""

        def has_them():
            assert self.process.poll() is None, self.output
            status = self.status if self.result.exists() else {}
            return all(status.get(name) == value for name, value in fields.items())

        until(has_them, seconds, lambda: f"{self.output}\n{self.status}")
        return self

    def _order(self, **orders):
        self._orders |= orders
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(self._orders))
        draft.replace(self._file)


class LocalRuns:
    """Starts commands in one test's folder, and on `close` kills what is left of them."""

    def __init__(self, folder):
        self.folder = folder
        self._runs = []

    def spawn(self, *command, **env):
        """Starts any command, with these variables added to the environment."""
        self._runs.append(Run(command, self.folder, env))
        return self._runs[-1]

    def start(self, manifest, **env):
        """Starts a job with `rankwise run --local`."""
        file = self._write(manifest)
        return self.spawn("rankwise", "run", "--local", "-f", file, "--result", "{result}", **env)

    def steer(self, manifest, held=(), **env):
        """Starts a job as a `SteeredRun`. Its agents are replaced even if it has no spares."""
        file = self._write(manifest | {"spec": {"spareNodes": 0} | manifest["spec"]})
        self._runs.append(SteeredRun(file, self.folder, env, held))
        return self._runs[-1]

    def _write(self, manifest):
        file = self.folder / f"job-{len(self._runs)}.yaml"
        file.write_text(json.dumps(manifest))
        return file

    def run(self, manifest, code=0, **env):
        """Runs a job to its end, and checks the exit code."""
        return self.start(manifest, **env).finish(code)

    def close(self):
        for run in self._runs:
            run.process.kill()
            run.process.wait()
            for pid in run.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def coordinator_of(local, run):
    """The port and the token of a local run's coordinator."""
    environment = Path(f"/proc/{run.agent(0)}/environ").read_text()
    port = int(re.search(r"RANKWISE_PORT=(\d+)", environment)[1])
    [token] = local.folder.glob("*/.rankwise/config/token")
    return port, token.read_text()


def losses(output):
    """The losses that rank 0 has printed, in order."""
    return [float(loss) for loss in re.findall(r"^\[rank 0\] step \d+ loss (\S+)$", output, re.M)]
