"""The few pods among which the coordinator can move, and whose majority decides where it runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contact:
    """One pod, and the address at which it answers for the coordinator."""

    pod: int
    incarnation: int
    host: str
    port: int
    machine: str | None = None

    @property
    def address(self) -> tuple[str, int]:
        return self.host, self.port


@dataclass(frozen=True)
class Voters:
    """Who votes, according to one coordinator. Every order has this, and every agent keeps it.

    While the set is being changed, a majority is needed of both `current` and `former`, as in
    Raft's joint consensus. So two sides of a partition never both have one.
    """

    coordinator: Contact
    term: int  # higher than that of any coordinator that this one's agents have followed
    serial: int = 0  # counts the changes within the term
    current: tuple[Contact, ...] = ()
    former: tuple[Contact, ...] = ()

    @property
    def version(self) -> tuple[int, ...]:
        """Sorts copies from the oldest. Two coordinators can claim one term, so the pod counts."""
        return self.term, self.coordinator.pod, self.serial

    @property
    def everyone(self) -> tuple[Contact, ...]:
        return tuple(dict.fromkeys((*self.current, *self.former)))
