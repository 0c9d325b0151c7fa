"""Revisions, with which `rankwise sync` and `rankwise restart` ask for a new attempt.

An archive of code travels on a connection of its own, so that it never delays a heartbeat.
"""

import hashlib
from dataclasses import dataclass

MAX_ARCHIVE_BYTES = 16 * 2**20
MAX_CONFLICTS = 5


def digest(archive: bytes) -> str:
    return hashlib.sha256(archive).hexdigest()


@dataclass(frozen=True)
class Revision:
    """A value of `spec.revision`, and the code that goes with it."""

    number: int = 0
    code: str | None = None  # the archive's digest; None if the job's code has never changed


@dataclass(frozen=True)
class CodeRequest:
    """Asks for an archive: an agent asks the coordinator, and that asks an agent which has it."""

    code: str


@dataclass(frozen=True)
class CodeArchive:
    """Announces an archive, whose bytes follow this message."""

    code: str
    size: int


@dataclass(frozen=True)
class RevisionRequest:
    """The command line's news of a revision. The operator brings the same, a little later."""

    revision: Revision


@dataclass(frozen=True)
class RevisionState:
    """The answer to a `RevisionRequest`."""

    attempt: int | None = None  # the latest, once one has started with this revision or a later one
    message: str = ""  # until then, what it is waiting for
    lacks_code: bool = False  # neither the coordinator nor any pod has the archive
    has_failed: bool = False  # some pod cannot unpack it
    conflicts: tuple[str, ...] = ()  # the first of the new files that some pod has left out
