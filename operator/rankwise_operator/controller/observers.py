"""One connection to each running job's coordinator."""

from collections.abc import Callable, Sequence

from rankwise.protocol.voters import Contact
from rankwise_operator.api.job import TrainingJob
from rankwise_operator.controller.queue import Key
from rankwise_operator.observer import Observer
from rankwise_operator.plan import names


class Observers:
    """Holds at most one `Observer` for each job, tied to the job's placement.

    Each new report wakes the job. The reconciler must call `forget` for a job that is finished or
    deleted, or the observer would redial for ever.
    """

    def __init__(self, wake: Callable[[Key], None]) -> None:
        self._wake = wake
        self._observers: dict[Key, tuple[str, Observer]] = {}

    def follow(
        self, key: Key, job: TrainingJob, contacts: Sequence[Contact], token: str
    ) -> Observer | None:
        """The job's observer, started once there is a pod among `contacts`.

        It stays when they have all ended, so that the last report can still be read.
        """
        placement = f"{names.uid(job)}/{job.status.placed.number}"
        if key in self._observers:
            followed, observer = self._observers[key]
            if followed == placement:
                observer.follow(contacts)
                return observer
            self.forget(key)
        if not contacts:
            return None
        observer = Observer(contacts, token, lambda: self._wake(key), job.spec.lease)
        self._observers[key] = placement, observer
        return observer

    def announce_suspension(self, key: Key) -> None:
        if key in self._observers:
            self._observers[key][1].announce_suspension()

    def forget(self, key: Key) -> None:
        if key in self._observers:
            self._observers.pop(key)[1].close()
