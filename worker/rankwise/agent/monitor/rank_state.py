"""Works out a rank's state: from its probe's sample, or from outside if the probe cannot run."""

import signal
from dataclasses import replace

from rankwise.agent.monitor.probe_server import ProbedRank
from rankwise.agent.process import process_tree
from rankwise.diagnosis import exits, frames
from rankwise.protocol.rank_state import RankActivity, RankState
from rankwise.protocol.verdict import Verdict

SILENT_SECONDS = 2.0
# A dump reads frames without a lock. That is safe while one call holds the GIL, but not in a
# process that is merely starved, so it waits until a stall is about to be reported.
DUMP_SECONDS = 12.0


def is_silent(probed: ProbedRank, now: float) -> bool:
    """Whether a probe that should be sending samples has stopped doing so."""
    is_due = probed.is_connected and not probed.sample.is_final
    return is_due and now - probed.last_sample_at >= SILENT_SECONDS


def state_of(probed: ProbedRank, has_lost_peer: bool, now: float) -> RankState | None:
    """The rank's current state, or None if that is unknown, as after an `exec`."""
    state = replace(probed.sample.state, idle_seconds=now - probed.last_progress_at)
    if has_lost_peer:
        script_exit = probed.sample.script_exit
        return replace(
            state,
            activity=RankActivity.LOST_PEER,
            location=script_exit.location if script_exit else state.location,
        )
    if probed.has_vanished:
        is_gone = not process_tree.is_alive(probed.hello.pid)
        return (
            replace(state, activity=RankActivity.EXITED, location=None, stack=None, groups=())
            if is_gone
            else None
        )
    if not is_silent(probed, now):
        return state
    if process_tree.is_stopped(probed.hello.pid):
        return replace(state, activity=RankActivity.STOPPED, location=None, stack=None, groups=())
    stack = frames.from_dump(probed.dump)
    return replace(
        state,
        activity=RankActivity.HOLDS_GIL,
        location=frames.user_location(stack, probed.hello.folder),
        stack=frames.format_stack(stack[-25:]) if stack else None,
    )


def exception_of(probed: ProbedRank) -> Verdict | None:
    """The verdict on the exception that a waiting rank is handling, should that prove fatal."""
    if not (handled := probed.sample.handled_exception) or not probed.is_connected:
        return None
    verdict = exits.explain(exits.ProcessExit(probed.hello.rank, None, script_exit=handled))
    return None if verdict.secondary else verdict


def dump_if_silent(probed: ProbedRank, is_urgent: bool, now: float) -> None:
    """Has faulthandler dump a silent rank's stacks, once for each silence.

    The probe's thread must be asleep. One that is runnable lacks a CPU and not the GIL.
    """
    is_due = is_silent(probed, now) and (is_urgent or now - probed.last_sample_at >= DUMP_SECONDS)
    if (
        is_due
        and probed.dump_requested_at < probed.last_sample_at
        and process_tree.is_asleep(probed.sample.probe_thread)
    ):
        probed.dump_requested_at = now
        process_tree.send(signal.SIGURG, process_tree.ProcessTree().descendants([probed.hello.pid]))
