"""The termination message. It is kept up to date, because a killed agent gets no last word."""

from pathlib import Path

from rankwise.console import log
from rankwise.protocol import codec
from rankwise.protocol.messages import TerminationMessage


class TerminationMessageFile:
    def __init__(self, path: str | None) -> None:
        self._path = path
        self._written: TerminationMessage | None = None

    def write(self, note: TerminationMessage) -> None:
        if not self._path or note == self._written:
            return
        try:
            Path(self._path).write_bytes(codec.dumps(note).encode(errors="replace"))
            self._written = note
        except OSError as error:  # a full disk must not end a healthy job
            log(f"cannot write the termination message: {error}")
