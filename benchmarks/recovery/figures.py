"""The results of all rounds, and how they are printed."""

import statistics
from collections.abc import Callable

from benchmarks.recovery.launchers import IMAGE
from tests.support.cluster import Cluster

Figures = dict[str, dict[str, list[float | None]]]  # by measure and launcher


def take(measure: Callable[[Cluster], Figures]) -> Figures:
    """Measures on the test bed, with the chart installed, and prints the results."""
    cluster = Cluster([], "testbed", "localhost/rankwise", "test", IMAGE)
    with cluster.installed():
        figures = measure(cluster)
    for name, launchers in figures.items():
        for launcher, runs in launchers.items():
            print(f"{name}; {launcher}: {summary(runs)}")
    return figures


def summary(runs: list[float | None]) -> str:
    if not (values := [run for run in runs if run is not None]):
        return f"no recovery in {len(runs)} runs"
    text = f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
    return f"{text}, no recovery in {runs.count(None)} of {len(runs)}" if None in runs else text
