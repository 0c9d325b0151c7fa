"""Prints views and data, to a terminal or a pipe."""

import json
import shlex
import sys
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rankwise.protocol.verdict import seconds_since_epoch
from rankwise.text import plain
from rankwise_cli.client import Client
from rankwise_cli.manifests import kube_yaml
from rankwise_cli.output import Format, as_json, print_data

PHASES = {
    "Running": "green",
    "Succeeded": "green",
    "Failed": "red",
    "Stalled": "red",
    "Degraded": "yellow",
    "Held": "red",
    "Suspended": "blue",
}
_UNWRAPPED = 100_000


def console() -> Console:
    return Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else _UNWRAPPED)


def show(view: RenderableType) -> None:
    terminal = console()
    with terminal.capture() as captured:
        terminal.print(view)
    print("\n".join(line.rstrip() for line in captured.get().split("\n")), end="", flush=True)


def animate(views: Iterable[RenderableType]) -> None:
    """Redraws each view in place, or in a pipe prints one after the other."""
    if not sys.stdout.isatty():
        for view in views:
            show(view)
            print()
        return
    with Live(console=console(), auto_refresh=False) as screen:
        for view in views:
            screen.update(view, refresh=True)


def dump(data: object, form: Format, is_first: bool = True) -> None:
    text = as_json(data, indent=2) + "\n"
    if form == Format.YAML:
        text = "---\n" * (not is_first) + kube_yaml.dump_all([json.loads(text)])
    print_data(text)


def invocation(client: Client, command: str, *arguments: str) -> str:
    """A command for the user to type, with the flags that select the same cluster."""
    return f"rankwise {command} {shlex.join([*arguments, *client.flags])}".rstrip()


def words(text: object, style: str = "") -> Text:
    """Untrusted text, made safe to print: without markup or terminal escape sequences."""
    return Text(plain(str(text)).encode(errors="replace").decode(), style)


def phase(name: str) -> Text:
    return words(name, f"bold {PHASES.get(name, 'yellow')}")


def indented(view: RenderableType) -> Padding:
    return Padding(view, (0, 0, 0, 2), expand=False)


def rows(cells: Iterable[Iterable[RenderableType]]) -> RenderableType:
    """An indented table in which only the last column wraps."""
    table = Table.grid(padding=(0, 2, 0, 0))
    for row in cells:
        table.add_row(*row)
    for column in table.columns:
        column.no_wrap, column.overflow = column is not table.columns[-1], "fold"
    return indented(table)


def duration(seconds: float) -> str:
    """A short duration such as `90s` or `3h`, as kubectl writes an age."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def time_left(seconds: int) -> str:
    """More exact than `duration`, such as `2h59m`."""
    minutes, hours = seconds // 60, seconds // 3600
    if hours >= 48:
        return f"{hours // 24}d{hours % 24}h"
    return f"{hours}h{minutes % 60:02}m" if hours else duration(seconds)


def ago(stamp: str | None, now: float) -> Text:
    then = seconds_since_epoch(stamp or "")
    return Text(f"{duration(now - then)} ago" if then else "", "dim")


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """Writes numbers as at most `most` ranges, such as `0-4, 6`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = (str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    return ", ".join([*shown, *(["..."] if runs[most:] else [])])
