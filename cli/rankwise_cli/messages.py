"""What the CLI itself says, on stderr and always as plain text."""

import os
import sys

from rankwise.text import plain


class InputError(Exception):
    """The user has something to correct. Each argument is one problem with its remedy."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class NoCluster(InputError):
    """None is chosen."""


class ClusterError(Exception):
    """`status` is the API server's HTTP status, or 0 if it gave none."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        """An API server that is starting may refuse for a moment what it allowed before."""
        return self.status in (0, 401, 403, 429) or self.status >= 500


def say(message: str) -> None:
    try:
        print(f"rankwise: {plain(message)}", file=sys.stderr, flush=True)
    except OSError:  # nobody is listening, which changes nothing about the job
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
