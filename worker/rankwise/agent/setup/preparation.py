"""Gets a pod ready, once in its life: the job's `prepare`, and then the preflight."""

import asyncio
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace

from rankwise.access import environment
from rankwise.agent import tasks
from rankwise.agent.process.ranks import Launch, Ranks
from rankwise.agent.process.reaper import Reaper
from rankwise.agent.settings import Settings
from rankwise.agent.setup import preflight
from rankwise.agent.setup.environment import node_environment
from rankwise.agent.setup.workspace import Workspace
from rankwise.console import log
from rankwise.diagnosis.exits import ProcessExit, explain
from rankwise.protocol.history import History
from rankwise.protocol.messages import RUNNING_PREPARE
from rankwise.protocol.verdict import MESSAGE_BYTES, Cause, Verdict
from rankwise.text import one_line

MAX_RETRY_SECONDS = 30
# The shell sets these itself, so they are not among what `prepare` meant to export.
_SHELL_VARIABLES = ("_", "SHLVL", "PWD", "OLDPWD")
_DUMP_ENV = "import json, os; print(json.dumps(dict(os.environ)))"


class Preparation:
    """Runs the job's `prepare` script and the preflight in a task of its own.

    The agent creates one, and reads its public fields whenever `on_change` is called. It ends in
    one of two ways: `doing` becomes None and `inspection` is set, or `unfit` is set.
    """

    def __init__(
        self,
        settings: Settings,
        workspace: Workspace,
        reaper: Reaper,
        on_change: Callable[[], None],
    ) -> None:
        self.doing: str | None = "starting"  # the current step in words; None once ready
        self.unfit: Verdict | None = None  # why the node will never be ready
        self.inspection: preflight.Inspection | None = None
        self._settings, self._workspace, self._reaper = settings, workspace, reaper
        self._name, self._on_change = _name_of(settings), on_change
        self._shell: Ranks | None = None
        self._exported = settings.home / "exported.json"  # it holds the job's secrets
        self._shell_changed = asyncio.Event()
        self._task = tasks.start(self._run())

    async def close(self) -> None:
        """Cancels the preparation, and stops any process that `prepare` left running."""
        self._task.cancel()
        await self._stop_shell()
        self._exported.unlink(missing_ok=True)

    async def _run(self) -> None:
        try:
            await self._get_ready()
        except Exception as error:  # or the job would wait for this node forever
            self._give_up(Verdict(Cause.SETUP, f"could not get ready: {error!r}"))

    async def _get_ready(self) -> None:
        settings = self._settings
        env = node_environment(settings.position, os.environ, self._workspace)
        if settings.job.prepare:
            self._offer_to_shells(env, is_prepared=False)
            env = await self._prepare(settings.job.prepare, env)
        if self.unfit:
            return
        self._offer_to_shells(env, is_prepared=True)
        self._set_status("checking its hardware")
        self.inspection = await asyncio.to_thread(preflight.inspect, env)
        for finding in self.inspection.findings(
            settings.position.procs_per_node, settings.job.gpus
        ):
            if finding.cause:
                self._give_up(Verdict(finding.cause, finding.message))
            else:
                log(f"warning: {self._name}: {finding.message}")
        if not self.unfit:
            self._set_status(None)

    def _offer_to_shells(self, env: dict[str, str], is_prepared: bool) -> None:
        if self._settings.ready_port is not None:  # `rankwise shell` is only for pods
            environment.publish(self._settings.home, env, is_prepared)

    async def _prepare(self, script: str, env: dict[str, str]) -> dict[str, str]:
        """Runs the script, and returns the environment that it exported.

        A failed script is tried again for as long as the job's failure policy allows.
        """
        self._set_status(RUNNING_PREPARE)
        exported, retries = self._exported, 0
        while failure := await self._run_shell(script, env, str(exported)):
            exported.unlink(missing_ok=True)
            failure = replace(failure, message=f"prepare {failure.message}", secondary=None)
            spent = History(restarts=retries, disruptions=retries)
            if spent.reason_not_to_retry(failure, self._settings.read_policy()):
                self._give_up(failure)
                return env
            delay, retries = min(2**retries, MAX_RETRY_SECONDS), retries + 1
            log(f"{self._name}: {failure.message}; trying again in {delay} s")
            self._set_status(one_line(f"trying again after {failure.message}", MESSAGE_BYTES))
            await self._stop_shell()
            await asyncio.sleep(delay)
        if not exported.exists():  # the script ended in `exec`
            return env
        variables = json.loads(exported.read_bytes())
        exported.unlink()
        return {name: value for name, value in variables.items() if name not in _SHELL_VARIABLES}

    async def _run_shell(self, script: str, env: dict[str, str], exported: str) -> Verdict | None:
        """Runs the script once, and has it write its environment to the file `exported`.

        Returns the reason if it failed.
        """
        python = shlex.join([sys.executable, "-I", "-S", "-c", _DUMP_ENV])
        dump = f"{python} >{shlex.quote(exported)}"
        # The trap is for a script that exits early, the last line for one that sets its own trap.
        program = f'trap {shlex.quote(dump)} EXIT; set -e; eval "shift; $1"; {dump}'
        shell = shutil.which("bash", path=env.get("PATH")) or "/bin/sh"
        command = (shell, "-c", program, "prepare", script)
        launch = Launch(f"{self._name} prepare", command, env, self._workspace.existing_folder)
        self._shell = Ranks([launch], self._reaper, self._shell_changed.set)
        while not (self._shell.done or self._shell.setup_errors or self._shell.exit_codes):
            await self._wait_for_shell()
        if code := self._shell.exit_codes.get(None):
            return explain(ProcessExit(None, code, self._shell.tail(None)))
        return next(iter(self._shell.setup_errors), None)

    async def _stop_shell(self) -> None:
        if self._shell:
            self._shell.stop(grace=1)
            while not self._shell.gone:
                await self._wait_for_shell()

    async def _wait_for_shell(self) -> None:
        self._shell_changed.clear()
        await self._shell_changed.wait()

    def _set_status(self, doing: str | None) -> None:
        self.doing = doing
        self._on_change()

    def _give_up(self, verdict: Verdict) -> None:
        message = one_line(verdict.message, MESSAGE_BYTES)
        self.unfit = self._settings.locate(replace(verdict, message=message))
        log(str(self.unfit))
        self._set_status(message)


def _name_of(settings: Settings) -> str:
    """What to call a pod that has no node yet: the node with its index, if it will run that."""
    index, roster = settings.position.node, settings.read_policy().roster
    may_be_spare = settings.incarnation > 0 and roster and roster.is_elastic
    return f"pod {index}" if may_be_spare or index >= settings.position.nodes else f"node {index}"
