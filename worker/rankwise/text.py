"""Makes a job's text safe to show in a log, a terminal or a status."""

import re
from collections.abc import Collection

_TERMINAL_COMMANDS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movement
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # window titles, links, the clipboard
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)


def plain(text: str) -> str:
    """The text without anything that a terminal would obey, apart from tabs and newlines."""
    return _TERMINAL_COMMANDS.sub("", text)


def clip(text: str, limit: int) -> str:
    """At most `limit` bytes of UTF-8, ending in an ellipsis if anything was cut."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    return data[: limit - 3].decode(errors="ignore") + "..."


def abridge(text: str, limit: int) -> str:
    """Like `clip`, but cuts the middle out: a traceback or a path says the most at its end."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    head, tail = data[: limit // 4], data[limit // 4 + 3 - limit :]
    return f"{head.decode(errors='ignore')}...{tail.decode(errors='ignore')}"


def one_line(text: str, limit: int) -> str:
    """The text as one plain line of at most `limit` bytes."""
    return clip(" ".join(plain(text).split()), limit)


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 GPU" or "2 GPUs"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def enumerate_as(noun: str, numbers: Collection[int]) -> str:
    """A short list such as "rank 3", or "ranks 0, 1, 2, 3, 4 and 7 more"."""
    first = ", ".join(map(str, sorted(numbers)[:5]))
    if len(numbers) == 1:
        return f"{noun} {first}"
    return f"{noun}s {first}" + (f" and {len(numbers) - 5} more" if len(numbers) > 5 else "")


def name_nodes(nodes: Collection[int]) -> str:
    return enumerate_as("node", nodes)
