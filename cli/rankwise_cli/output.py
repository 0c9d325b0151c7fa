"""The CLI's own messages, which go to stderr, and the formats in which it prints data."""

import enum
import os
import sys

from rankwise.text import plain


class Format(enum.StrEnum):
    JSON = "json"
    YAML = "yaml"


def say(message: str) -> None:
    """Prints a message on stderr, without any terminal escape sequences that it holds."""
    try:
        print(f"rankwise: {plain(message)}", file=sys.stderr, flush=True)
    except OSError:  # the reader of stderr has gone, which must not affect the job
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
