"""Writes the pod's termination message, from which the operator learns how the agent ended."""

from pathlib import Path

from rankwise.console import log
from rankwise.protocol import codec
from rankwise.protocol.messages import TerminationMessage


class TerminationMessageFile:
    """Rewritten on every change and not just at exit, since an agent can be killed at any time."""

    def __init__(self, path: str | None) -> None:
        """Without a path, as on plain machines, nothing is written."""
        self._path = path
        self._written: TerminationMessage | None = None

    def write(self, message: TerminationMessage) -> None:
        if not self._path or message == self._written:
            return
        try:
            Path(self._path).write_bytes(codec.dumps(message).encode(errors="replace"))
            self._written = message
        except OSError as error:  # a full disk must not end a healthy job
            log(f"cannot write the termination message: {error}")
