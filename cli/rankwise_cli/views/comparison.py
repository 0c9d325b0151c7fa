"""The columns of `rankwise list -o wide`, in which the jobs of a sweep can be compared."""

import re
from collections import Counter
from collections.abc import Sequence

from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import Progress

MAX_METRICS = 8


def columns(jobs: Sequence[TrainingJob]) -> list[tuple[str, list[str]]]:
    """Each column's heading, and its text for each job. The metrics that most jobs have count."""
    metrics = [_metrics(job.status.progress or Progress()) for job in jobs]
    counts = Counter(name for values in metrics for name in sorted(values))
    found = [
        (name.upper(), [values.get(name, "-") for values in metrics])
        for name in sorted(name for name, _ in counts.most_common(MAX_METRICS))
    ]
    return [*found, ("ARGUMENTS", _differences([job.spec.command for job in jobs]))]


def _metrics(progress: Progress) -> dict[str, str]:
    finite = {name: _number(value) for name, value in (progress.metrics or {}).items()}
    return finite | dict.fromkeys(progress.not_finite or [], "not-finite")


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _differences(commands: Sequence[Sequence[str]]) -> list[str]:
    """What each command has that some other lacks. One command alone is shown whole."""
    split = list(map(_arguments, commands))
    shared = set.intersection(*map(set, split)) if len(split) > 1 else set()
    return [" ".join(one for one in own if one not in shared) or "-" for own in split]


def _arguments(command: Sequence[str]) -> list[str]:
    """Splits a command, or a shell's script in it, and keeps each option with its values."""
    found: list[str] = []
    for word in " ".join(command).split():
        if found and _is_option(found[-1]) and not (_is_option(word) or "=" in found[-1] + word):
            found[-1] += f" {word}"
        else:
            found.append(word)
    return found


def _is_option(word: str) -> bool:
    return bool(re.match(r"--|-[A-Za-z]", word))  # and not a negative number
