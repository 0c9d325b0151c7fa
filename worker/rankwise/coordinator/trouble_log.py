"""Chooses which slow ranks, and which metrics that are not finite, the job's log mentions."""

from rankwise.protocol.progress import Progress
from rankwise.protocol.troubles import describe_not_finite, describe_slow_rank
from rankwise.text import plain

# A trouble that comes and goes is news again only after it has been away for this long.
FORGET_SECONDS = 300.0
MAX_REMEMBERED = 64


class TroubleLog:
    """Remembers what has been said in the latest attempt, by rank or by a metric's name."""

    def __init__(self) -> None:
        self._attempt = -1
        self._seen_at: dict[int | str, float] = {}

    def new_lines(self, attempt: int, progress: Progress | None, now: float) -> list[str]:
        earlier = self._seen_at if attempt == self._attempt else {}
        seen_at = {key: then for key, then in earlier.items() if now - then < FORGET_SECONDS}
        self._attempt, self._seen_at, lines = attempt, seen_at, []
        for key, line in _lines(progress or Progress()).items():
            if key not in seen_at:
                if len(seen_at) >= MAX_REMEMBERED:
                    continue
                lines.append(plain(line))
            seen_at[key] = now
        return lines


def _lines(progress: Progress) -> dict[int | str, str]:
    lines: dict[int | str, str] = {
        metric.name: describe_not_finite(metric) for metric in progress.not_finite
    }
    for place, slow in enumerate(progress.slow_ranks):
        lines[slow.rank] = describe_slow_rank(slow, None if place else progress.speed)
    return lines
