"""Where a rank is. Its probe says, unless the process cannot run it."""

import signal
from dataclasses import replace

from rankwise.agent import processes
from rankwise.agent.probes import Subject
from rankwise.diagnosis import deaths, frames
from rankwise.protocol.signs import Sighting, Stance
from rankwise.protocol.verdict import Verdict

SILENT_SECONDS = 2.0
# A dump reads frames without a lock. That is safe while one call holds the GIL, but not in a
# process that is merely starved, so it waits until a stall is about to be reported.
DUMP_SECONDS = 12.0


def is_silent(subject: Subject, now: float) -> bool:
    is_due = subject.is_connected and not subject.sample.is_goodbye
    return is_due and now - subject.heard >= SILENT_SECONDS


def sight(subject: Subject, has_given_up: bool, now: float) -> Sighting | None:
    """None if there is no telling, as after an `exec`."""
    sighting = replace(subject.sample.sighting, still=now - subject.moved)
    if has_given_up:
        ending = subject.sample.ending
        return replace(
            sighting,
            stance=Stance.GAVE_UP,
            location=ending.location if ending else sighting.location,
        )
    if subject.has_vanished:
        is_gone = not processes.is_alive(subject.hello.pid)
        return (
            replace(sighting, stance=Stance.EXITED, location=None, stack=None, groups=())
            if is_gone
            else None
        )
    if not is_silent(subject, now):
        return sighting
    if processes.is_stopped(subject.hello.pid):
        return replace(sighting, stance=Stance.STOPPED, location=None, stack=None, groups=())
    stack = frames.from_dump(subject.dump)
    return replace(
        sighting,
        stance=Stance.HOLDS_GIL,
        location=frames.own_line(stack, subject.hello.folder),
        stack=frames.show(stack[-25:]) if stack else None,
    )


def exception_of(subject: Subject) -> Verdict | None:
    """The verdict on the exception that a waiting rank is handling, should that prove fatal."""
    if not (handling := subject.sample.handling) or not subject.is_connected:
        return None
    verdict = deaths.explain(deaths.Death(subject.hello.rank, None, ending=handling))
    return None if verdict.echo else verdict


def dump_if_silent(subject: Subject, is_urgent: bool, now: float) -> None:
    """Once for each silence. A probe that could run is starved, and not waiting for the GIL."""
    is_due = is_silent(subject, now) and (is_urgent or now - subject.heard >= DUMP_SECONDS)
    if is_due and subject.asked < subject.heard and processes.is_asleep(subject.sample.thread):
        subject.asked = now
        processes.send(signal.SIGURG, processes.Tree().descendants([subject.hello.pid]))
