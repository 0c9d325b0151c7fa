"""Draws medians as bars, with the range as a line."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = ("#1f6feb", "#afb8c1")


def draw(figures: dict[str, dict[str, list[float]]], file: Path) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for row, launchers in enumerate(figures.values()):
        for index, (launcher, runs) in enumerate(launchers.items()):
            place, median = row + 0.38 * (index - 0.5), statistics.median(runs or [0])
            spread = [[median - min(runs, default=0)], [max(runs, default=0) - median]]
            label = None if row else launcher
            axes.barh(place, median, 0.36, xerr=spread, color=COLOURS[index], label=label)
            text = f"  {median:.3g} s" if runs else "  no recovery"
            axes.text(max(runs, default=0), place, text, va="center")
    axes.set_yticks(range(len(figures)), list(figures))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("Seconds until every rank has taken a step")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
