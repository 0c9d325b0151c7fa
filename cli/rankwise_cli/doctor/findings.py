"""One thing that the test job has shown."""

import enum
from dataclasses import dataclass


class Severity(enum.StrEnum):
    """From the least to the most serious. Only a fault makes the command exit with 1."""

    NOTE = "note"
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    """One thing that the doctor has found, with where it was and what to do about it."""

    severity: Severity
    reason: str  # one CamelCase word, for programs
    message: str
    remedy: str | None = None
    ranks: tuple[int, ...] = ()
    nodes: tuple[int, ...] = ()
    machines: tuple[str, ...] = ()
    output: str | None = None  # a traceback, or the end of the job's log
