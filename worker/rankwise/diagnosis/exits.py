"""Puts the end of one process into words."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankwise.diagnosis import frames, hints
from rankwise.diagnosis.boilerplate import condense
from rankwise.protocol.samples import ScriptExit
from rankwise.protocol.verdict import (
    HOST_MEMORY_HINT,
    MESSAGE_BYTES,
    OUTPUT_BYTES,
    TRACEBACK_BYTES,
    Cause,
    Verdict,
)
from rankwise.text import abridge, clip, one_line

FATAL = "Fatal Python error: "
LAST_OUTPUT = "; last output: "
_FATAL_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


@dataclass(frozen=True)
class ProcessExit:
    """All that is known of it. Behind a launcher, that leaves out the code."""

    rank: int | None
    code: int | None  # negative for a signal
    tail: Sequence[str] = ()  # the last lines of output
    ending: ScriptExit | None = None
    dump: str = ""  # faulthandler's
    folder: str = ""
    ran_out_of_memory: bool = False  # the kernel has killed something in this container


def explain(death: ProcessExit) -> Verdict:
    verdict, clues = _from_script(death) or _from_outside(death)
    # A script's own error is most often only what it made of a peer's going away.
    hint = hints.secondary_failure_in(clues) or hints.look_up(clues)
    verdict = replace(
        verdict,
        cause=hint.cause or verdict.cause,
        message=one_line(verdict.message, MESSAGE_BYTES),
        rank=death.rank,
        hint=hint.text,
        secondary=hint.secondary,
    )
    was_killed = verdict.exit_code in (None, 128 + signal.SIGKILL) or "signal: Killed" in clues
    if was_killed and death.ran_out_of_memory:
        message = "was killed for memory" if verdict.cause != Cause.EXCEPTION else verdict.message
        return replace(
            verdict, cause=Cause.HOST_OUT_OF_MEMORY, message=message, hint=HOST_MEMORY_HINT
        )
    return verdict


def _from_script(death: ProcessExit) -> tuple[Verdict, str] | None:
    """It outranks a signal, since a process that has failed may well crash on its way out."""
    ending = death.ending
    if not ending or not ending.code:
        return None
    cause, message = Cause.EXIT_CODE, f"exited with code {ending.code}"
    says_little = not ending.error or "CalledProcessError" in ending.error
    if ending.is_uncaught:
        cause, message = Cause.EXCEPTION, ending.error or ""
    elif ending.error:
        message += f" after {ending.error}"
    elif words := _last_words(death.tail):
        message += LAST_OUTPUT + words
    verdict = Verdict(
        cause,
        message,
        exit_code=ending.code,
        location=ending.location,
        last_output=_last_lines(death.tail) if says_little else None,
        traceback=ending.traceback,
    )
    return verdict, ending.chain or "\n".join(death.tail[-3:])


def _from_outside(death: ProcessExit) -> tuple[Verdict, str]:
    code, tail, dump = death.code, death.tail, death.dump
    if FATAL not in dump:  # a script that turns faulthandler on itself sends the dump to stderr
        dump = "\n".join(tail) if code and code < 0 else ""
    dump = FATAL + dump.rpartition(FATAL)[2] if FATAL in dump else ""
    code = next((-it for name, it in _FATAL_SIGNALS.items() if FATAL + name in dump), code)
    if code is None:
        cause, message = Cause.SIGNAL, "ended without a word, as when killed"
    elif code < 0:
        cause, message = Cause.SIGNAL, f"killed by {_signal_name(-code)}"
    else:
        cause, message = Cause.EXIT_CODE, f"exited with code {code}"
    clues = (_reasons_for_abort(tail) if code == -signal.SIGABRT else []) or list(tail[-3:])
    if words := _last_words(clues):
        message += LAST_OUTPUT + words
    verdict = Verdict(
        cause,
        message,
        exit_code=code and (code if code > 0 else 128 - code),
        location=frames.own_line(frames.from_dump(dump), death.folder)
        or (death.ending.location if death.ending else None),
        last_output=_last_lines(tail),
        traceback=abridge(dump, TRACEBACK_BYTES) or None,
    )
    return verdict, "\n".join(clues)


def _reasons_for_abort(tail: Sequence[str]) -> list[str]:
    """C++ says why, in the case of NCCL over several lines, and then prints a long stack."""
    reasons = []
    for index, line in enumerate(tail):
        if "what():" in line or "Watchdog caught" in line:
            following = list(tail[index + 1 : index + 4])
            has_detail = "NCCL error" in line and "Last error:" in following[:2]
            reasons.append(condense("\n".join([line, *(following if has_detail else ())])))
    return reasons


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _last_words(tail: Sequence[str]) -> str | None:
    return next((line for line in reversed(tail) if any(map(str.isalnum, line))), None)


def _last_lines(tail: Sequence[str]) -> str | None:
    lines = [clip(line, OUTPUT_BYTES) for line in tail[-5:]]
    while len("\n".join(lines).encode()) > OUTPUT_BYTES:
        del lines[0]
    return "\n".join(lines) or None
