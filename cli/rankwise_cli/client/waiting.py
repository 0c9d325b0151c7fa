"""Waits for several jobs at once."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus

from rankwise_cli.errors import ClusterError
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.api.status import HELD

# By name, each job as it was last seen, or None if it was deleted before it had finished.
Latest = dict[str, TrainingJob | None]
OnChange = Callable[[str, TrainingJob | None], None]


def is_held(job: TrainingJob) -> bool:
    """Whether the job is held, and no `sync` or `restart` is on its way to change that."""
    return job.status.phase == HELD and (job.spec.revision or 0) <= (job.status.revision or 0)


def wait_for_all(
    jobs: Sequence[TrainingJob],
    changes: Callable[[TrainingJob], Iterator[TrainingJob]],
    until_held: bool,
    on_change: OnChange,
) -> Latest:
    """Follows each job in a thread, since a TTL could delete one while another is waited for."""
    news = queue.SimpleQueue[tuple[str, TrainingJob | Exception]]()
    is_abandoned = threading.Event()

    def has_ended(job: TrainingJob) -> bool:
        return job.status.is_final or (until_held and is_held(job))

    def follow(job: TrainingJob) -> None:
        try:
            for changed in changes(job):
                news.put((job.metadata.name, changed))
                if has_ended(changed) or is_abandoned.is_set():
                    return
        except Exception as error:
            news.put((job.metadata.name, error))

    by_name = {job.metadata.name: job for job in jobs}
    latest: Latest = dict(by_name)
    awaited, late = set(by_name), []
    for job in by_name.values():
        threading.Thread(target=follow, args=[job], daemon=True).start()
    try:
        while awaited:
            name, item = news.get()
            if isinstance(item, TimeoutError):
                late.append(str(item))
            elif isinstance(item, TrainingJob):
                latest[name] = item
                on_change(name, item)
                if not has_ended(item):
                    continue
            elif isinstance(item, ClusterError) and item.status == HTTPStatus.GONE:
                latest[name] = None
                on_change(name, None)
            else:
                raise item
            awaited.remove(name)
    finally:
        is_abandoned.set()
    if late:
        raise TimeoutError("\n".join(sorted(late)))
    return latest
