"""`rankwise-worker`: one pod's process, with the agent and, in one pod, the coordinator."""

import asyncio
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import rankwise
from rankwise.agent import tasks
from rankwise.agent.agent import Agent
from rankwise.agent.events import TerminationRequested
from rankwise.agent.outputs.pod_log import PodLog, keeping_log
from rankwise.agent.process import output, signals
from rankwise.agent.settings import Settings, from_config
from rankwise.agent.setup.environment import job_variables
from rankwise.agent.standalone import USAGE, standalone
from rankwise.agent.termination_message import TerminationMessageFile
from rankwise.console import log
from rankwise.errors import SetupError
from rankwise.protocol.config import Variable
from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, TerminationMessage
from rankwise.protocol.verdict import MESSAGE_BYTES, Cause, Verdict
from rankwise.text import one_line


def main() -> None:
    with contextlib.ExitStack() as at_exit:
        _run(at_exit)


def _run(at_exit: contextlib.ExitStack) -> None:
    message_file = TerminationMessageFile(os.environ.get(Variable.TERMINATION_MESSAGE))
    has_started = os.environ.get(Variable.INCARNATION, "0") != "0"
    try:
        if Variable.CONFIG in os.environ:
            settings = from_config(os.environ)
            os.environ.update(job_variables(settings.job))
            pod_log = at_exit.enter_context(keeping_log(settings))
            roster = settings.read_policy().roster
            has_started |= settings.handover.history.attempt >= 0
            has_started |= bool(roster and roster.is_elastic)  # it may be running without this pod
            succeeded = asyncio.run(run_node(settings, message_file, pod_log))
        elif sys.argv[1:2] in ([], ["-h"], ["--help"], ["--version"]):
            print(rankwise.__version__ if "--version" in sys.argv else USAGE)
            sys.exit(0 if sys.argv[1:] else 2)
        else:
            with tempfile.TemporaryDirectory(prefix="rankwise-") as home:
                settings = standalone(sys.argv[1:], os.environ, Path(home))
                succeeded = asyncio.run(run_node(settings, message_file))
    except SetupError as error:
        log(str(error))
        message_file.write(_failed_to_start(one_line(str(error), MESSAGE_BYTES), has_started))
        sys.exit(2)
    output.wait_for_reader()
    sys.exit(0 if succeeded else 1)


def _failed_to_start(problem: str, has_started: bool) -> TerminationMessage:
    """The termination message of an agent that could not start."""
    if has_started:
        # The job has started before, so the problem is this machine's, and another pod may do
        # better. For example, this pod's predecessor may still hold a port here.
        return TerminationMessage(unfit=Verdict(Cause.DISRUPTED, problem))
    history = History().record(Verdict(Cause.SETUP, problem))
    return TerminationMessage(
        Phase.FAILED, history=history, message=f"the job cannot start: {problem}"
    )


async def run_node(
    settings: Settings, message_file: TerminationMessageFile, pod_log: PodLog | None = None
) -> bool:
    """Runs the agent, and the coordinator whenever it is here. Returns whether all went well."""
    agent = Agent(settings, message_file)
    # This must come before any `await`, at which the agent starts its first process.
    _listen_for_stop(agent, settings.parent_pipe)

    async def run_then_wind_down() -> bool:
        succeeded = await _run_agent(agent, message_file, pod_log)
        await agent.host.wind_down()
        return succeeded

    return await tasks.run_with_services(run_then_wind_down(), agent.host.serve())


def _listen_for_stop(agent: Agent, parent_pipe: int | None) -> None:
    """Has the agent stop on a signal, or when the launcher of a local run closes its pipe."""
    loop = asyncio.get_running_loop()

    def stop() -> None:
        agent.handle(TerminationRequested())
        agent.outputs.copy_now()

    signals.handle(stop=lambda _: stop(), forward=agent.forward_signal)
    if parent_pipe is not None:

        def launcher_died() -> None:
            loop.remove_reader(parent_pipe)
            stop()

        loop.add_reader(parent_pipe, launcher_died)


async def _run_agent(
    agent: Agent, message_file: TerminationMessageFile, pod_log: PodLog | None
) -> bool:
    client = agent.client
    services = client.stay_connected(), client.follow_best_coordinator(), agent.check_lease()
    others = agent.standbys.run(), agent.snapshots.rank_server.serve(), agent.outputs.run(pod_log)
    try:
        return await tasks.supervise(tasks.run_with_services(agent.run(), *services, *others))
    except Exception as error:
        message_file.add_crash(error)
        raise
    finally:
        await agent.reaper.end_all()
