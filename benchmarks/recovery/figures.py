"""The results of all rounds, and how they are printed."""

import statistics

Figures = dict[str, dict[str, list[float | None]]]  # by measure and launcher


def summary(runs: list[float | None]) -> str:
    if not (values := [run for run in runs if run is not None]):
        return f"no recovery in {len(runs)} runs"
    text = f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
    return f"{text}, no recovery in {runs.count(None)} of {len(runs)}" if None in runs else text
