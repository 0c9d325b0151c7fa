"""What the CLI itself says, on stderr and always as plain text."""

import sys

from rankwise.text import plain


class InputError(Exception):
    """The user has something to correct. Each argument is one problem with its remedy."""


def say(message: str) -> None:
    print(f"rankwise: {plain(message)}", file=sys.stderr, flush=True)
