"""An agent's permission to run ranks, which lasts only while the coordinator answers."""

from rankwise.protocol.timing import LEASE_SECONDS

# A connection can die without a reset. Giving up on it after this long leaves time for two more.
RECONNECT_AFTER_SECONDS = LEASE_SECONDS / 3


class Lease:
    """Held for `LEASE_SECONDS` from the sending of the latest message that was acknowledged.

    Counting from the sending, and not from the answer, makes the lease run out here no later than
    the coordinator expects, however long the answer took.
    """

    def __init__(self) -> None:
        self._sent_at: float | None = None

    def renew(self, sent_at: float) -> None:
        self._sent_at = sent_at

    def is_held(self, now: float) -> bool:
        return self._sent_at is not None and now - self._sent_at < LEASE_SECONDS

    def was_renewed_since(self, moment: float) -> bool:
        return self._sent_at is not None and self._sent_at >= moment
