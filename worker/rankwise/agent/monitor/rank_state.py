"""Where a rank is. Its probe says, unless the process cannot run it."""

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
    is_due = probed.is_connected and not probed.sample.is_goodbye
    return is_due and now - probed.heard >= SILENT_SECONDS


def sight(probed: ProbedRank, has_given_up: bool, now: float) -> RankState | None:
    """None if there is no telling, as after an `exec`."""
    state = replace(probed.sample.state, still=now - probed.moved)
    if has_given_up:
        ending = probed.sample.ending
        return replace(
            state,
            activity=RankActivity.LOST_PEER,
            location=ending.location if ending else state.location,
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
        location=frames.own_line(stack, probed.hello.folder),
        stack=frames.show(stack[-25:]) if stack else None,
    )


def exception_of(probed: ProbedRank) -> Verdict | None:
    """The verdict on the exception that a waiting rank is handling, should that prove fatal."""
    if not (handling := probed.sample.handling) or not probed.is_connected:
        return None
    verdict = exits.explain(exits.ProcessExit(probed.hello.rank, None, ending=handling))
    return None if verdict.secondary else verdict


def dump_if_silent(probed: ProbedRank, is_urgent: bool, now: float) -> None:
    """Once for each silence. A probe that could run is starved, and not waiting for the GIL."""
    is_due = is_silent(probed, now) and (is_urgent or now - probed.heard >= DUMP_SECONDS)
    if is_due and probed.asked < probed.heard and process_tree.is_asleep(probed.sample.thread):
        probed.asked = now
        process_tree.send(signal.SIGURG, process_tree.ProcessTree().descendants([probed.hello.pid]))
