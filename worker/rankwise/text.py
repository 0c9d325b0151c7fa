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


def one_line(text: str, limit: int) -> str:
    return clip(" ".join(plain(text).split()), limit)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def name_nodes(nodes: Collection[int]) -> str:
    first = ", ".join(map(str, sorted(nodes)[:5]))
    if len(nodes) == 1:
        return f"node {first}"
    return f"nodes {first}" + (f" and {len(nodes) - 5} more" if len(nodes) > 5 else "")
