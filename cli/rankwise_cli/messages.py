"""What the CLI itself says, on stderr and always as plain text."""

import os
import sys

from rankwise.text import plain


class InputError(Exception):
    """The user has something to correct. Each argument is one problem with its remedy."""


def say(message: str) -> None:
    try:
        print(f"rankwise: {plain(message)}", file=sys.stderr, flush=True)
    except OSError:  # nobody is listening, which changes nothing about the job
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
