"""Puts the end of a process into words."""

import signal
from collections.abc import Sequence
from pathlib import Path

from rankwise.protocol.verdict import MESSAGE_BYTES, OUTPUT_BYTES, Cause, Verdict
from rankwise.text import clip, one_line


def exited(code: int, tail: Sequence[str], rank: int | None) -> Verdict:
    """`code` is negative for a signal; `tail` is the last lines of output."""
    if code < 0:
        cause, message = Cause.SIGNAL, f"killed by {_signal_name(-code)}"
    else:
        cause, message = Cause.EXIT_CODE, f"exited with code {code}"
    if words := next((line for line in reversed(tail) if any(map(str.isalnum, line))), None):
        message += f"; last output: {words}"
    return Verdict(
        cause,
        one_line(message, MESSAGE_BYTES),
        rank=rank,
        exit_code=code if code >= 0 else 128 - code,
        last_output=_last_lines(tail) or None,
    )


def refused(file: str) -> Verdict:
    return Verdict(Cause.SETUP, one_line(Path(file).read_text(errors="replace"), MESSAGE_BYTES))


def failed_to_start(program: str, folder: str | None, error: Exception) -> Verdict:
    reason = getattr(error, "strerror", None) or str(error)
    if folder and getattr(error, "filename", None) == folder:
        message = f"cannot enter the working folder {folder!r}: {reason}"
    elif isinstance(error, FileNotFoundError):
        message = (
            f"the command {program!r} was not found; check its spelling, and that it is "
            "installed and on PATH. Each argument is its own item in `command`"
        )
    else:
        message = f"cannot run the command {program!r}: {reason}"
    return Verdict(Cause.SETUP, one_line(message, MESSAGE_BYTES))


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _last_lines(tail: Sequence[str]) -> str:
    lines = [clip(line, OUTPUT_BYTES) for line in tail[-5:]]
    while len("\n".join(lines).encode()) > OUTPUT_BYTES:
        del lines[0]
    return "\n".join(lines)
